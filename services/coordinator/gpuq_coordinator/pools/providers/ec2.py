"""Amazon EC2's spot and on-demand instances, through boto3, which is an optional dependency."""

import asyncio
import math
import os
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit

from gpuq_coordinator.pools.providers.base import Provider, ProviderError, usable
from gpuq_coordinator.pools.rules.market import Failure, Listed, Wish
from gpuq_sdk.contract.units import GIB, KIB, MIB, parse_dollars
from gpuq_sdk.errors import InvalidArgumentError
from gpuq_sdk.join import is_loopback
from gpuq_sdk.v1.pool_pb2 import Offer, PoolSpec

IMAGE = "Deep Learning Base OSS Nvidia Driver GPU AMI (Ubuntu 24.04)*"
TYPES = "g4dn.*,g5.*,g6.*,g6e.*,p4d.*,p4de.*,p5.*,p5e.*,p5en.*"
NOTICE_URL = "http://169.254.169.254/latest/meta-data/spot/instance-action"
TAG = "gpuq-label"
# These are the list prices in us-east-1, for a GB: of gp3 for a month, and of traffic out.
DISK_PRICE = 0.08
TRAFFIC_PRICE = 0.09
ADDRESS_PRICE = 0.005
HOURS_A_MONTH = 30 * 24
# A spot price moves, and the instance is billed at no more than the bid.
BID_MARGIN = 1.1
_NO_CAPACITY = ("InsufficientInstanceCapacity", "SpotMaxPriceTooLow", "Unsupported")
_BILLED = ["pending", "running", "stopping", "stopped"]


class Ec2(Provider):
    """An offer is one instance type in one availability zone, with the id TYPE@ZONE."""

    OPTIONS = ("region", "types", "prices", "subnet", "security_group", "key_name", "traffic")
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
        if spec.on_demand and not self._prices:
            raise InvalidArgumentError(
                "EC2 does not tell on-demand prices with its offers; give them, as in "
                "--option prices=g5.xlarge=1.006,g6.xlarge=0.805"
            )
        self._disk = math.ceil((spec.disk_bytes or self.DISK_BYTES) / GIB)
        self._extras = DISK_PRICE * self._disk / HOURS_A_MONTH + ADDRESS_PRICE
        self._extras += TRAFFIC_PRICE * self.number("traffic", 1)

    async def is_remote(self) -> bool:
        client = await asyncio.to_thread(self._client)
        return not is_loopback(urlsplit(client.meta.endpoint_url).hostname)

    async def check(self) -> None:
        await self.machines()
        await self._image()

    async def offers(self, wishes: Sequence[Wish]) -> list[Offer]:
        patterns = _split(self.spec.options.get("types", "")) or [*self._prices] or _split(TYPES)
        filters = _filters({"instance-type": patterns})
        types = await self._all("describe_instance_types", "InstanceTypes", Filters=filters)
        by_name = {each["InstanceType"]: each for each in types if _has_usable_gpus(each)}
        if not by_name:
            return []
        zone = await self._zone_of_subnet()
        bids = await (self._fixed_prices if self.spec.on_demand else self._bids)([*by_name])
        return usable(
            [
                self._offer(by_name[name], place, bid)
                for (name, place), bid in bids.items()
                if name in by_name and zone in (None, place)
            ]
        )

    async def create(self, offer: Offer, label: str, script: str) -> str:
        try:
            request = self._request(offer, await self._image())
        except ProviderError as error:
            raise ProviderError(str(error), Failure.REFUSED) from None
        tags = [{"Key": key, "Value": label} for key in (TAG, "Name")]
        answer = await self._call(
            "run_instances",
            ClientToken=label,
            UserData=script,
            TagSpecifications=[{"ResourceType": "instance", "Tags": tags}],
            **request,
        )
        return str(answer["Instances"][0]["InstanceId"])

    async def machines(self) -> list[Listed]:
        filters = _filters({"tag-key": [TAG], "instance-state-name": _BILLED})
        return [
            Listed(
                each["InstanceId"],
                next(tag["Value"] for tag in each["Tags"] if tag["Key"] == TAG),
                each["State"]["Name"].startswith("stop"),
            )
            for group in await self._all("describe_instances", "Reservations", Filters=filters)
            for each in group["Instances"]
        ]

    async def destroy(self, machine_id: str) -> None:
        try:
            await self._call("terminate_instances", InstanceIds=[machine_id])
        except ProviderError as error:
            if error.code != "InvalidInstanceID.NotFound":
                raise

    def _offer(self, kind: dict[str, Any], zone: str, bid: float) -> Offer:
        gpu = kind["GpuInfo"]["Gpus"][0]
        return Offer(
            id=f"{kind['InstanceType']}@{zone}",
            gpu_model=gpu["Name"],
            gpus=gpu["Count"],
            vram_bytes=gpu["MemoryInfo"]["SizeInMiB"] * MIB,
            ram_bytes=kind["MemoryInfo"]["SizeInMiB"] * MIB,
            price=bid + self._extras,
            bid=bid,
        )

    def _request(self, offer: Offer, image: dict[str, Any]) -> dict[str, Any]:
        (kind, zone) = offer.id.split("@")
        options = self.spec.options
        disk = {"VolumeSize": self._disk, "VolumeType": "gp3", "DeleteOnTermination": True}
        spot = {"SpotInstanceType": "one-time", "MaxPrice": f"{offer.bid:.4f}"}
        request = {
            "ImageId": image["ImageId"],
            "InstanceType": kind,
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

    async def _bids(self, types: list[str]) -> dict[tuple[str, str], float]:
        history = await self._all(
            "describe_spot_price_history",
            "SpotPriceHistory",
            InstanceTypes=types,
            ProductDescriptions=["Linux/UNIX"],
            StartTime=datetime.now(UTC),
        )
        return {
            (row["InstanceType"], row["AvailabilityZone"]): round(
                float(row["SpotPrice"]) * BID_MARGIN, 4
            )
            for row in sorted(history, key=lambda row: row["Timestamp"])
        }

    async def _fixed_prices(self, types: list[str]) -> dict[tuple[str, str], float]:
        rows = await self._all(
            "describe_instance_type_offerings",
            "InstanceTypeOfferings",
            LocationType="availability-zone",
            Filters=_filters({"instance-type": types}),
        )
        priced = (row for row in rows if row["InstanceType"] in self._prices)
        return {(r["InstanceType"], r["Location"]): self._prices[r["InstanceType"]] for r in priced}

    async def _zone_of_subnet(self) -> str | None:
        if not (subnet := self.spec.options.get("subnet")):
            return None
        answer = await self._call("describe_subnets", SubnetIds=[subnet])
        return str(answer["Subnets"][0]["AvailabilityZone"])

    async def _image(self) -> dict[str, Any]:
        search: dict[str, Any] = {"ImageIds": [self.spec.image]}
        if not self.spec.image:
            filters = _filters({"name": [IMAGE], "architecture": ["x86_64"]})
            search = {"Owners": ["amazon"], "Filters": filters}
        images: list[dict[str, Any]] = (await self._call("describe_images", **search))["Images"]
        if not images:
            raise ProviderError(
                f"this region has no image {self.spec.image or IMAGE}; give --image the id of one "
                "with NVIDIA's driver"
            )
        return max(images, key=lambda image: image["CreationDate"])

    async def _all(self, method: str, key: str, **request: Any) -> list[dict[str, Any]]:
        found = []
        while True:
            page = await self._call(method, **request)
            found += page[key]
            if not page.get("NextToken"):
                return found
            request["NextToken"] = page["NextToken"]

    async def _call(self, method: str, **request: Any) -> Any:
        client = await asyncio.to_thread(self._client)
        from botocore import exceptions

        try:
            return await asyncio.to_thread(getattr(client, method), **request)
        except exceptions.ClientError as error:
            code = error.response["Error"].get("Code", "")
            status = error.response["ResponseMetadata"]["HTTPStatusCode"]
            is_refusal = status < 500 or code == "RequestLimitExceeded"
            failure = Failure.REFUSED if is_refusal else Failure.UNCLEAR
            failure = Failure.TAKEN if code in _NO_CAPACITY else failure
            message = f"EC2 answered {code}: {error.response['Error'].get('Message')}"
            raise ProviderError(message, failure, code) from None
        except exceptions.BotoCoreError as error:
            raise ProviderError(f"the call to EC2 failed: {error}") from None

    def _client(self) -> Any:
        names = ("ACCESS_KEY", "SECRET_KEY", "SESSION_TOKEN", "PROFILE")
        usual = ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN", "PROFILE")
        own = [os.environ.get(f"GPUQ_EC2_{name}") for name in names]
        keys = own if any(own) else [os.environ.get(f"AWS_{name}") for name in usual]
        return _connect(self.spec.options["region"], *(each or None for each in keys))


@lru_cache(maxsize=16)
def _connect(
    region: str, access: str | None, secret: str | None, token: str | None, profile: str | None
) -> Any:
    try:
        import boto3
        from botocore import config, exceptions, session
    except ImportError:
        raise ProviderError(
            "EC2 needs boto3; run `pip install 'gpuqctl[ec2]'` where the coordinator is installed",
            Failure.REFUSED,
        ) from None
    if not (access and secret) and not profile:
        raise ProviderError(
            "the coordinator has no keys for EC2; set GPUQ_EC2_ACCESS_KEY and GPUQ_EC2_SECRET_KEY, "
            "or GPUQ_EC2_PROFILE, and run `gpuqctl up` again",
            Failure.REFUSED,
        )
    # The renter repeats every call but a create, which must not be repeated.
    settings = config.Config(retries={"total_max_attempts": 1}, connect_timeout=10, read_timeout=40)
    try:
        core = session.Session(profile=None if access else profile)
        for source in ("container-role", "iam-role"):  # Only keys that were given are used.
            core.get_component("credential_provider").remove(source)
        account = boto3.Session(access, secret, token, region, botocore_session=core)
        return account.client("ec2", config=settings)
    except (exceptions.BotoCoreError, ValueError) as error:
        raise ProviderError(f"EC2 cannot be used: {error}", Failure.REFUSED) from None


def _has_usable_gpus(kind: dict[str, Any]) -> bool:
    gpus = kind.get("GpuInfo", {}).get("Gpus") or [{}]
    is_x86 = "x86_64" in kind["ProcessorInfo"]["SupportedArchitectures"]
    return is_x86 and gpus[0].get("Manufacturer") == "NVIDIA" and bool(gpus[0].get("Count"))


def _filters(values: dict[str, list[str]]) -> list[dict[str, Any]]:
    return [{"Name": name, "Values": each} for name, each in values.items()]


def _split(text: str) -> list[str]:
    return text.replace(",", " ").split()
