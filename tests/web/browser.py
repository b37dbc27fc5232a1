import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

NAMES = ("chromium", "chromium-browser", "google-chrome")


@contextmanager
def chromium():
    """It can reach nothing but loopback."""
    program = next(filter(None, map(shutil.which, NAMES)), None)
    assert program, "these tests need Chromium on PATH; try `apt install chromium`"
    flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=program, args=[*flags, "--disable-quic"]
        )
        try:
            yield browser
        finally:
            browser.close()
