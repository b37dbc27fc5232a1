"""The names of container images."""

import re

from gpuq_sdk.errors import InvalidArgumentError

DEFAULT_REGISTRY = "docker.io"
_WORD = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_REGISTRY = (
    r"(?:[A-Za-z0-9][A-Za-z0-9-]*(?:\.[A-Za-z0-9-]+)+|localhost|[A-Za-z0-9][A-Za-z0-9-]*(?=:))"
)
_IMAGE = re.compile(
    rf"(?:(?P<registry>{_REGISTRY}(?::[0-9]+)?)/)?(?P<path>{_WORD}(?:/{_WORD})*)"
    r"(?P<version>(?::\w[\w.-]{0,127})?(?:@sha256:[0-9a-f]{64})?)",
    re.ASCII,
)


def is_image(name: str) -> bool:
    return len(name) <= 400 and _IMAGE.fullmatch(name) is not None


def parse_image(text: str) -> str:
    """Checks a name as docker reads it. No valid name can be taken for a flag."""
    name = text.strip().removeprefix("docker://")
    if name and not is_image(name):
        raise InvalidArgumentError(
            f"{text[:80]!r} is not the name of an image; write it in lower case, like python:3.12 "
            "or ghcr.io/team/trainer:v2"
        )
    return name


def full_name(image: str) -> str:
    """Spells out the registry and the tag that a name implies. Any other text is returned as it is."""
    if (match := _IMAGE.fullmatch(image)) is None:
        return image
    registry, path = match["registry"] or DEFAULT_REGISTRY, match["path"]
    if registry == DEFAULT_REGISTRY and "/" not in path:
        path = f"library/{path}"
    return f"{registry}/{path}{match['version'] or ':latest'}"
