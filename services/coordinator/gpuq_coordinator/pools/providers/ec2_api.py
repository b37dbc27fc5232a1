"""Calls to Amazon, through boto3, which is an optional dependency."""

import asyncio
import os
from functools import lru_cache
from typing import Any

from gpuq_coordinator.pools.providers.base import ProviderError
from gpuq_coordinator.pools.rules.market import Failure

_NO_CAPACITY = ("InsufficientInstanceCapacity", "UnfulfillableCapacity", "Unsupported")
_QUOTA = "ask for more vCPUs of that family under Service Quotas, for this region"
_REMEDIES = {
    "AuthFailure.ServiceLinkedRoleCreationNotPermitted": (
        "make the role once, with `aws iam create-service-linked-role --aws-service-name "
        "spot.amazonaws.com`"
    ),
    "MaxSpotInstanceCountExceeded": _QUOTA,
    "VcpuLimitExceeded": _QUOTA,
    "UnauthorizedOperation": "allow the keys ec2:Describe*, RunInstances, CreateTags and TerminateInstances",
    "VPCIdNotSpecified": "this region has no default VPC, so give --option subnet=ID",
    "InvalidSubnetID": "give --option subnet= the id of a subnet in this region",
    "InvalidGroup": "give --option security_group= the id of a group in the subnet's VPC",
    "InvalidKeyPair": "give --option key_name= the name of a key pair in this region",
    "InvalidAMIID": "give --image the id of an AMI in this region",
}
MAX_QUOTED = 120


class Api:
    """The calls for one region, with the keys that the coordinator has now."""

    def __init__(self, region: str) -> None:
        self._region = region

    async def client(self, service: str = "ec2") -> Any:
        # AWS_ENDPOINT_URL alone is usually meant for a store, so only EC2's own variable counts.
        endpoint = os.environ.get("AWS_ENDPOINT_URL_EC2") or None
        return await asyncio.to_thread(_connect, service, self._region, endpoint, *self.keys())

    @staticmethod
    def keys() -> list[str]:
        names = ("ACCESS_KEY", "SECRET_KEY", "SESSION_TOKEN", "PROFILE")
        usual = ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN", "PROFILE")
        own = [os.environ.get(f"GPUQ_EC2_{name}", "") for name in names]
        return own if any(own) else [os.environ.get(f"AWS_{name}", "") for name in usual]

    async def call(self, method: str, service: str = "ec2", **request: Any) -> Any:
        client = await self.client(service)
        from botocore import exceptions

        try:
            return await asyncio.to_thread(getattr(client, method), **request)
        except exceptions.ClientError as error:
            raise _translated(error.response) from None
        except exceptions.BotoCoreError as error:
            raise ProviderError(f"the call to EC2 failed: {error}") from None

    async def all(self, method: str, key: str, **request: Any) -> list[dict[str, Any]]:
        found = []
        while True:
            page = await self.call(method, **request)
            found += page[key]
            if not page.get("NextToken"):
                return found
            request["NextToken"] = page["NextToken"]


def filters(values: dict[str, list[str]]) -> list[dict[str, Any]]:
    return [{"Name": name, "Values": each} for name, each in values.items()]


def _translated(response: dict[str, Any]) -> ProviderError:
    code = response["Error"].get("Code", "")
    is_refusal = (
        response["ResponseMetadata"]["HTTPStatusCode"] < 500 or code == "RequestLimitExceeded"
    )
    failure = Failure.REFUSED if is_refusal else Failure.UNCLEAR
    message = f"EC2 answered {code}: {response['Error'].get('Message')}"
    if remedy := _REMEDIES.get(code) or _REMEDIES.get(code.partition(".")[0]):
        message = f"{message[:MAX_QUOTED]}; {remedy}"
    return ProviderError(message, Failure.NO_CAPACITY if code in _NO_CAPACITY else failure, code)


@lru_cache(maxsize=16)
def _connect(
    service: str,
    region: str,
    endpoint: str | None,
    access: str,
    secret: str,
    token: str,
    profile: str,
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
    settings = config.Config(
        retries={"total_max_attempts": 1},
        connect_timeout=10,
        read_timeout=40,
        ignore_configured_endpoint_urls=True,
    )
    try:
        core = session.Session(profile=None if access else profile)
        for source in ("container-role", "iam-role"):  # Only keys that were given are used.
            core.get_component("credential_provider").remove(source)
        partitions = core.get_available_partitions()
        if not any(region in core.get_available_regions("ec2", each) for each in partitions):
            raise ValueError(
                f"boto3 knows no region {region[:40]!r}; write it like us-east-1, or upgrade boto3"
            )
        given = (each or None for each in (access, secret, token))
        account = boto3.Session(*given, region, botocore_session=core)
        return account.client(service, endpoint_url=endpoint, config=settings)
    except (exceptions.BotoCoreError, ValueError) as error:
        raise ProviderError(f"EC2 cannot be used: {error}", Failure.REFUSED) from None
