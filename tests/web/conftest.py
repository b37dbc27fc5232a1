import pytest
from playwright.sync_api import expect

from tests.web.browser import chromium

expect.set_options(timeout=45_000)


@pytest.fixture(scope="session")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def page(browser):
    """It fails the test on a script error, a blocked resource, or a dialog other than a question."""
    faults = []

    def answer(dialog):
        faults.extend([dialog.message] * (dialog.type != "confirm"))
        dialog.accept()

    with browser.new_context(ignore_https_errors=True) as context:
        context.set_default_timeout(45_000)
        opened = context.new_page()
        opened.on("pageerror", faults.append)
        opened.on(
            "console", lambda line: faults.extend([line.text] * ("Security Policy" in line.text))
        )
        opened.on("dialog", answer)
        yield opened
    assert not faults


@pytest.fixture(params=[(1280, 800), (360, 700)], ids=["desktop", "phone"])
def sized(page, request):
    """The page, at each of two widths."""
    page.set_viewport_size(dict(zip(("width", "height"), request.param, strict=True)))
    return page
