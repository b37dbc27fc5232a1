"""Reads a store's region from its URL."""

import re
from urllib.parse import urlsplit

_REGION_IN_HOST = re.compile(
    r"s3(?:-fips)?[.-](?:dualstack\.)?([a-z]{2}(?:-[a-z]+)+-\d+)\.|(\w+)\.your-objectstorage\.com"
)


def region_in(url: str) -> str:
    """The region that a URL such as https://s3.eu-west-1.amazonaws.com names, if any."""
    match = _REGION_IN_HOST.match(urlsplit(url).netloc)
    return (match[1] or match[2]) if match else ""
