"""The script that a rented machine runs when it starts, to join the cluster."""

import math

from gpuq_coordinator.pools.providers.base import Provider
from gpuq_coordinator.pools.rules import pool_specs
from gpuq_sdk.contract.machines import install
from gpuq_sdk.contract.machines.images import is_image
from gpuq_sdk.v1.fleet_service_pb2 import Installer
from gpuq_sdk.v1.pool_pb2 import Offer

UNREACHABLE = "10m"
"""An idle machine releases itself after this long without the coordinator."""

HOPELESS = 3
"""The status with which install.sh says that this machine will never do."""
# torch.compile and Triton need one, and CUDA's small images have none.
_COMPILER = (
    "command -v cc > /dev/null || { apt-get update -q && apt-get install -qy gcc libc6-dev; }\n"
)
# The coordinator may be away for a moment, so the line is tried until the pool would give up too.
_SCRIPT = """\
#!/bin/sh
command -v curl > /dev/null || {{ apt-get update -q && apt-get install -qy curl ca-certificates; }}
{compiler}export GPUQ_RENTED=1
give_up_at=$(($(date +%s) + {seconds}))
until {line}; do
    if [ $? = {hopeless} ] || [ "$(date +%s)" -ge $give_up_at ]; then
        {release}
        exit 1
    fi
    sleep 2
done
"""


def start_script(
    provider: Provider, installer: Installer, join: str, node: str, offer: Offer
) -> str:
    spec = provider.spec
    flags = [f"--node={node}", f"--class={','.join(pool_specs.classes_of(spec, offer))}"]
    flags += [
        f"--price={pool_specs.unit_price(offer):.4f}",
        f"--exit-when-unreachable={UNREACHABLE}",
    ]
    if not offer.gpus:
        flags.append("--cpu")
    if network := pool_specs.network_of(spec, offer):
        flags.append(f"--network={network}")
    if is_image(spec.container_image):  # vast also has tags of its own, with an @.
        flags.append(f"--image={spec.container_image}")
    if provider.self_release:
        flags.append(f"--on-exit={provider.self_release}")
    if provider.spot_notice:
        flags.append(f"--spot-notice={provider.spot_notice}")
    return _SCRIPT.format(
        seconds=math.ceil(spec.join_timeout_seconds),
        line=install.line(installer, join, flags),
        release=provider.self_release,
        compiler=_COMPILER if spec.container_image else "",
        hopeless=HOPELESS,
    )
