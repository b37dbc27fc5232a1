"""Amazon EC2's spot and on-demand instances."""

import math
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any
from urllib.parse import urlsplit

from gpuq_coordinator.pools.providers.base import (
    MAX_MESSAGE,
    Provider,
    ProviderError,
    digest,
    usable,
)
from gpuq_coordinator.pools.providers.ec2_api import Api, filters
from gpuq_coordinator.pools.rules import pool_specs
from gpuq_coordinator.pools.rules.market import Failure, Listed, Wish
from gpuq_sdk.contract.machines.regions import region_in
from gpuq_sdk.contract.units import GIB, KIB, MIB, parse_dollars
from gpuq_sdk.errors import InvalidArgumentError
from gpuq_sdk.join import is_loopback
from gpuq_sdk.v1.pool_pb2 import Offer, PoolSpec

IMAGE = "Deep Learning Base OSS Nvidia Driver GPU AMI (Ubuntu 24.04)*"
TYPES = "g4dn.*,g5.*,g6.*,g6e.*,p4d.*,p4de.*,p5.*,p5e.*,p5en.*"
NOTICE_URL = "http://169.254.169.254/latest/meta-data/spot/instance-action"
TAG = "gpuq-label"
# These are the list prices in us-east-1, for a GB: of gp3 for a month, of traffic out, and through a NAT.
DISK_PRICE = 0.08
TRAFFIC_PRICE = 0.09
NAT_PRICE = 0.045
ADDRESS_PRICE = 0.005
HOURS_A_MONTH = 30 * 24
_CAPABILITIES = {
    "K80": 3.7,
    "M60": 5.2,
    "V100": 7.0,
    "T4": 7.5,
    "A100": 8.0,
    "A10G": 8.6,
    "L4": 8.9,
}
_CAPABILITIES |= {"L40S": 8.9, "H100": 9.0, "H200": 9.0, "B200": 10.0}
# The quotas of vCPUs, by the first letter of a family and whether it is on demand.
_QUOTAS = {("g", False): "L-3819A6DF", ("g", True): "L-DB2E81BA"}
_QUOTAS |= {("p", False): "L-7212CCBC", ("p", True): "L-417A185B"}
_BILLED = ["pending", "running", "stopping", "stopped"]


_accounts: dict[str, str] = {}
"""By the digest of the keys."""


class Ec2(Provider):
    """An offer is one instance type in one availability zone, with the id TYPE@ZONE."""

    OPTIONS = ("region", "types", "prices", "subnet", "security_group", "key_name", "traffic_price")
    MAX_SCRIPT = 16 * KIB
    DISK_BYTES = 100 * GIB
    IS_TRUSTED = True

    def __init__(self, spec: PoolSpec) -> None:
        super().__init__(spec)
        self.self_release = "poweroff"
        self.spot_notice = "" if spec.on_demand else NOTICE_URL
        # The region is an option and not a variable, since the pool must look in the same one for ever.
        if not spec.options.get("region"):
            raise InvalidArgumentError("give EC2's region, as in --option region=us-east-1")
        pairs = [each.partition("=") for each in _split(spec.options.get("prices", ""))]
        self._prices = {kind: parse_dollars(price) for kind, _, price in pairs}
        if (spec.on_demand or spec.on_demand_after_seconds) and not self._prices:
            raise InvalidArgumentError(
                "EC2 does not tell on-demand prices with its offers; give them, as in "
                "--option prices=g5.xlarge=1.006,g6.xlarge=0.805"
            )
        self._disk = math.ceil((spec.disk_bytes or self.DISK_BYTES) / GIB)
        self._extras = DISK_PRICE * self._disk / HOURS_A_MONTH + ADDRESS_PRICE
        self._traffic_price = pool_specs.number(spec, "traffic_price", TRAFFIC_PRICE)
        self._api = Api(spec.options["region"])

    @classmethod
    def note_store(cls, spec: PoolSpec, url: str) -> None:
        """Traffic to S3 in the same region is free."""
        is_s3 = (urlsplit(url).hostname or "").endswith(".amazonaws.com")
        if is_s3 and (region_in(url) or "us-east-1") == spec.options.get("region"):
            spec.options.setdefault("traffic_price", "0")

    async def is_remote(self) -> bool:
        return not is_loopback(urlsplit((await self._api.client()).meta.endpoint_url).hostname)

    async def account(self) -> str:
        key = digest(*self._api.keys())
        if key not in _accounts:
            named = filters({"group-name": ["default"]})
            groups = (await self._api.call("describe_security_groups", Filters=named))[
                "SecurityGroups"
            ]
            _accounts[key] = groups[0]["OwnerId"] if groups else key
        return _accounts[key]

    async def check(self) -> None:
        await self.machines()
        image = await self._image()
        disks = (each for each in image["BlockDeviceMappings"] if "Ebs" in each)
        roots = (each for each in disks if each["DeviceName"] == image["RootDeviceName"])
        if (least := max((each["Ebs"]["VolumeSize"] for each in roots), default=0)) > self._disk:
            raise ProviderError(
                f"the image takes a disk of {least}G; give --disk {least + 25}G or more"
            )
        if image["Architecture"] != "x86_64":
            raise ProviderError("the image is not for x86-64; give --image the id of one that is")
        await self._check_subnet()
        if offers := await self.offers([]):
            await self._check_quota(offers)
            try:
                request = self._request(min(offers, key=lambda offer: offer.price), image, "check")
                await self._api.call("run_instances", DryRun=True, **request)
            except ProviderError as error:
                if error.code != "DryRunOperation":
                    raise

    async def _check_subnet(self) -> None:
        subnet = await self._subnet()
        if subnet is None or subnet["MapPublicIpOnLaunch"]:
            return
        in_vpc = filters({"vpc-id": [subnet["VpcId"]]})
        tables = await self._api.all("describe_route_tables", "RouteTables", Filters=in_vpc)
        links = [(link, table) for table in tables for link in table["Associations"]]
        own = [table for link, table in links if link.get("SubnetId") == subnet["SubnetId"]]
        main = [table for link, table in links if link.get("Main")]
        routes = (route for table in own or main for route in table["Routes"])
        ways_out = (r for r in routes if r.get("DestinationCidrBlock") == "0.0.0.0/0")
        has_nat = any(not each.get("GatewayId", "").startswith("igw-") for each in ways_out)
        if not has_nat and self.spec.options.get(pool_specs.CHECK_ADDRESS) != "no":
            raise ProviderError(
                "machines in that subnet get no public address, and it has no NAT, so they could not "
                "join; turn on its auto-assigned addresses, or give another --option subnet="
            )

    async def _check_quota(self, offers: list[Offer]) -> None:
        """A new account may run no GPU at all. Keys that may not read the quotas pass."""
        codes = {_QUOTAS.get((offer.id[0], self.spec.on_demand)) for offer in offers}
        for code in codes:
            try:
                asked = {"ServiceCode": "ec2", "QuotaCode": code}
                answer = code and await self._api.call(
                    "get_service_quota", "service-quotas", **asked
                )
            except ProviderError:
                return
            if not answer or answer["Quota"]["Value"]:
                return
        raise ProviderError(
            "this account's quota of vCPUs for these instances is 0 in this region; ask for more "
            f"under Service Quotas ({', '.join(sorted(filter(None, codes)))})"
        )

    async def offers(self, wishes: Sequence[Wish]) -> list[Offer]:
        patterns = _split(self.spec.options.get("types", "")) or [*self._prices] or _split(TYPES)
        chosen = filters({"instance-type": patterns})
        types = await self._api.all("describe_instance_types", "InstanceTypes", Filters=chosen)
        by_name = {each["InstanceType"]: each for each in types if _has_usable_gpus(each)}
        if not by_name:
            return []
        subnet = await self._subnet()
        zone = subnet and subnet["AvailabilityZone"]
        nat_price = NAT_PRICE if subnet and not subnet["MapPublicIpOnLaunch"] else 0
        bids = await (self._fixed_prices if self.spec.on_demand else self._spot_prices)([*by_name])
        return usable(
            [
                self._offer(by_name[name], place, bid, nat_price)
                for (name, place), bid in bids.items()
                if name in by_name and zone in (None, place)
            ],
            on_demand=self.spec.on_demand,
        )

    async def create(self, offer: Offer, label: str, script: str) -> str:
        try:
            request = self._request(offer, await self._image(), label)
        except ProviderError as error:
            raise ProviderError(str(error), Failure.REFUSED) from None
        answer = await self._api.call(
            "run_instances", ClientToken=label, UserData=script, **request
        )
        return str(answer["Instances"][0]["InstanceId"])

    async def machines(self) -> list[Listed]:
        chosen = filters({"tag-key": [TAG], "instance-state-name": _BILLED})
        groups = await self._api.all("describe_instances", "Reservations", Filters=chosen)
        found = [each for group in groups for each in group["Instances"]]
        prices = {}
        if spot := {e["InstanceType"] for e in found if e.get("InstanceLifecycle") == "spot"}:
            with suppress(ProviderError):  # The last price counts until another is known.
                prices = await self._spot_prices(sorted(spot))
        return [self._listed(each, prices) for each in found]

    def _listed(self, instance: dict[str, Any], prices: dict[tuple[str, str], float]) -> Listed:
        price = prices.get((instance["InstanceType"], instance["Placement"]["AvailabilityZone"]))
        is_priced = price is not None and instance.get("InstanceLifecycle") == "spot"
        return Listed(
            instance["InstanceId"],
            next(tag["Value"] for tag in instance["Tags"] if tag["Key"] == TAG),
            is_stopped=instance["State"]["Name"].startswith("stop"),
            message=instance.get("StateReason", {}).get("Message", "")[:MAX_MESSAGE],
            price=(price or 0) + self._extras if is_priced else None,
            started_at=instance["LaunchTime"].timestamp(),
        )

    async def last_lines(self, machine_id: str) -> str:
        answer = await self._api.call("get_console_output", InstanceId=machine_id, Latest=True)
        return str(answer.get("Output", ""))

    async def destroy(self, machine_id: str) -> None:
        try:
            answer = await self._api.call("terminate_instances", InstanceIds=[machine_id])
        except ProviderError as error:
            if error.code != "InvalidInstanceID.NotFound":
                raise
        else:
            before = (each["PreviousState"]["Name"] for each in answer["TerminatingInstances"])
            if {"shutting-down", "terminated"}.isdisjoint(before):
                return
        self.found_gone.add(machine_id)

    def _offer(self, kind: dict[str, Any], zone: str, bid: float, nat_price: float) -> Offer:
        gpu = kind["GpuInfo"]["Gpus"][0]
        return Offer(
            id=f"{kind['InstanceType']}@{zone}",
            gpu_model=gpu["Name"],
            gpus=gpu["Count"],
            vram_bytes=gpu["MemoryInfo"]["SizeInMiB"] * MIB,
            ram_bytes=kind["MemoryInfo"]["SizeInMiB"] * MIB,
            price=bid + self._extras,
            bid=bid,
            zone=zone,
            price_per_gb_out=self._traffic_price + nat_price,
            price_per_gb_in=nat_price,
            compute_capability=_CAPABILITIES.get(gpu["Name"], 0),
        )

    def _request(self, offer: Offer, image: dict[str, Any], label: str) -> dict[str, Any]:
        (kind, zone) = offer.id.split("@")
        options = self.spec.options
        disk = {"VolumeSize": self._disk, "VolumeType": "gp3", "DeleteOnTermination": True}
        # Amazon advises against a highest price, which only adds interruptions. The lists follow the price.
        spot = {"SpotInstanceType": "one-time"}
        tags = [{"Key": key, "Value": label} for key in (TAG, "Name")]
        request = {
            "ImageId": image["ImageId"],
            "InstanceType": kind,
            "TagSpecifications": [{"ResourceType": "instance", "Tags": tags}],
            "MinCount": 1,
            "MaxCount": 1,
            "Placement": {"AvailabilityZone": zone},
            "BlockDeviceMappings": [{"DeviceName": image["RootDeviceName"], "Ebs": disk}],
            "InstanceInitiatedShutdownBehavior": "terminate",
            "SubnetId": options.get("subnet"),
            "SecurityGroupIds": _split(options.get("security_group", "")),
            "KeyName": options.get("key_name"),
        }
        if not self.spec.on_demand:
            request["InstanceMarketOptions"] = {"MarketType": "spot", "SpotOptions": spot}
        return {name: value for name, value in request.items() if value}

    async def _spot_prices(self, types: list[str]) -> dict[tuple[str, str], float]:
        history = await self._api.all(
            "describe_spot_price_history",
            "SpotPriceHistory",
            InstanceTypes=types,
            ProductDescriptions=["Linux/UNIX"],
            StartTime=datetime.now(UTC),
        )
        return {
            (row["InstanceType"], row["AvailabilityZone"]): float(row["SpotPrice"])
            for row in sorted(history, key=lambda row: row["Timestamp"])
        }

    async def _fixed_prices(self, types: list[str]) -> dict[tuple[str, str], float]:
        rows = await self._api.all(
            "describe_instance_type_offerings",
            "InstanceTypeOfferings",
            LocationType="availability-zone",
            Filters=filters({"instance-type": types}),
        )
        priced = (row for row in rows if row["InstanceType"] in self._prices)
        return {(r["InstanceType"], r["Location"]): self._prices[r["InstanceType"]] for r in priced}

    async def _subnet(self) -> dict[str, Any] | None:
        if not (subnet := self.spec.options.get("subnet")):
            return None
        return dict((await self._api.call("describe_subnets", SubnetIds=[subnet]))["Subnets"][0])

    async def _image(self) -> dict[str, Any]:
        search: dict[str, Any] = {"ImageIds": [self.spec.image]}
        if not self.spec.image:
            chosen = filters({"name": [IMAGE], "architecture": ["x86_64"]})
            search = {"Owners": ["amazon"], "Filters": chosen}
        images: list[dict[str, Any]] = (await self._api.call("describe_images", **search))["Images"]
        if not images:
            raise ProviderError(
                f"this region has no image {self.spec.image or IMAGE}; give --image the id of one "
                "with NVIDIA's driver"
            )
        return max(images, key=lambda image: image["CreationDate"])


def _has_usable_gpus(kind: dict[str, Any]) -> bool:
    gpus = kind.get("GpuInfo", {}).get("Gpus") or [{}]
    is_x86 = "x86_64" in kind["ProcessorInfo"]["SupportedArchitectures"]
    return is_x86 and gpus[0].get("Manufacturer") == "NVIDIA" and bool(gpus[0].get("Count"))


def _split(text: str) -> list[str]:
    return text.replace(",", " ").split()
