"""What the tests of the page do again and again."""

from playwright.sync_api import expect


def sign_in(page, rig, view="fleet", join=None):
    page.goto(rig.ctl("dashboard", "-q", env=join and {"GPUQ_JOIN": join}).stdout.strip())
    expect(page.get_by_role("button", name="Sign out")).to_be_visible()
    page.goto(f"{rig.web}/#/{view}")


def button(page, name):
    return page.get_by_role("button", name=name)


def link(page, name):
    return page.get_by_role("link", name=name)


def ids(page):
    return page.locator("tbody tr td:first-child")


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")
