"""What a job's software needs of a GPU and its driver, the same way for a worker and for an offer."""

import re
from typing import NamedTuple

from gpuq_sdk.errors import InvalidArgumentError
from gpuq_sdk.v1.fleet_pb2 import Gpu
from gpuq_sdk.v1.job_pb2 import GpuNeeds

Version = tuple[int, ...]
UNCHECKED = "0"
"""The value of --cuda with which gpuq compares nothing."""

_VERSION = re.compile(r"(\d{1,2})(?:\.(\d{1,2})(?:\.\d{1,3})?)?", re.ASCII)
_IN_PACKAGES = re.compile(
    r"^(?:nvidia-cuda-runtime(?:-cu\d+)?==|conda (?:cuda-version|cudatoolkit)=|torch==\S+\+cu)(1\d)",
    re.M,
)
_IN_IMAGE = re.compile(r"(?:cuda[-_:]?|[-_:+]cu)(1\d)(?:\.?\d|\b)")


class Needs(NamedTuple):
    """GpuNeeds in a form that can be compared and hashed."""

    version: Version = ()
    least_capability: float = 0
    most_capability: float = 0

    @classmethod
    def of(cls, needs: GpuNeeds) -> "Needs":
        return cls(version_of(needs.cuda_version), needs.least_capability, needs.most_capability)

    def met_by(self, version: Version, capability: float) -> bool:
        """What is not known of a GPU is taken to be enough."""
        if version and version < self.version:
            return False
        most = self.most_capability or capability
        return not capability or self.least_capability <= capability <= most

    def __str__(self) -> str:
        parts = [f"a driver for CUDA {format_version(self.version)}"] if self.version else []
        if self.least_capability:
            end = f"to {self.most_capability:.1f}" if self.most_capability else "or more"
            parts.append(f"compute capability {self.least_capability:.1f} {end}")
        return " and ".join(parts)


def is_met(needs: GpuNeeds, gpu: Gpu) -> bool:
    return Needs.of(needs).met_by(version_of(gpu.cuda_version), gpu.compute_capability)


def describe(version: Version, capability: float) -> str:
    parts = [f"CUDA {format_version(version)}"] if version else []
    parts += [f"compute capability {capability:.1f}"] if capability else []
    return " and ".join(parts)


def version_of(text: str) -> Version:
    """Returns () for text that names no version."""
    match = _VERSION.fullmatch(text)
    return (int(match[1]), int(match[2] or 0)) if match and int(match[1]) else ()


def format_version(version: Version) -> str:
    return ".".join(map(str, version))


def parse_version(value: str | float) -> str:
    text = str(value).strip()
    if not _VERSION.fullmatch(text) or 0 < int(text.partition(".")[0]) < 9:
        raise InvalidArgumentError(f"{text[:40]!r} is not a CUDA version; write it like 12.4")
    return format_version(version_of(text)) or UNCHECKED


def needed_by_packages(versions: str) -> Version:
    """A build runs on any driver of its major version. Of several, the oldest may be the one in use."""
    return min(((int(major), 0) for major in _IN_PACKAGES.findall(versions)), default=())


def needed_by_image(image: str) -> Version:
    match = _IN_IMAGE.search(image.partition("@")[0])
    return (int(match[1]), 0) if match else ()
