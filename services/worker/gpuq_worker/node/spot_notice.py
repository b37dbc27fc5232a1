"""Polls the URL at which a provider announces that it is about to take the machine away."""

import logging
import os
import signal
import threading
import time
from urllib.parse import urljoin

import urllib3

log = logging.getLogger(__name__)

POLL_SECONDS = 1
# Google's service answers FALSE until there is a notice, where EC2's answers with status 404.
_NO_NOTICE = (b"FALSE", b"")


def watch(url: str) -> None:
    """Sends SIGTERM to this process once there is a notice."""
    threading.Thread(target=_poll, args=(url,), daemon=True).start()


def _poll(url: str) -> None:
    http, complaint = urllib3.PoolManager(timeout=2, retries=False), ""
    headers = {"Metadata-Flavor": "Google"}
    while True:
        time.sleep(POLL_SECONDS)
        try:
            if _has_notice(http, url, headers):
                break
        except (urllib3.exceptions.HTTPError, ValueError) as error:
            if complaint != (complaint := type(error).__name__):
                log.warning("--spot-notice does not work: %s", error)
    log.warning("the provider is about to take this machine away")
    os.kill(os.getpid(), signal.SIGTERM)


def _has_notice(http: urllib3.PoolManager, url: str, headers: dict[str, str]) -> bool:
    answer = http.request("GET", url, headers=headers)
    if answer.status == 401:  # EC2 wants a session token.
        life = {"X-aws-ec2-metadata-token-ttl-seconds": "21600"}
        token = http.request("PUT", urljoin(url, "/latest/api/token"), headers=life)
        headers["X-aws-ec2-metadata-token"] = token.data.decode()
        answer = http.request("GET", url, headers=headers)
    return answer.status == 200 and answer.data.strip() not in _NO_NOTICE
