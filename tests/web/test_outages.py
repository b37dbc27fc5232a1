"""What the page says while something does not answer, and its sign-in over TLS and across a fail-over."""

import re

import pytest
from playwright.sync_api import expect

from tests.rig import until
from tests.rig.rig import free_port
from tests.web.steps import button, fits, ids, link, sign_in

pytestmark = pytest.mark.web


def test_a_frozen_store_or_coordinator_is_named_and_nothing_pretends_to_have_worked(
    make_rig, sized
):
    rig, page = make_rig(own_servers=True), sized
    rig.add_worker("w")
    job = rig.wait(rig.sh("echo loss 1", metrics={"loss": r"loss (\S+)"})).id
    rig.terminate("coordinator")  # The next one has nothing of the log in memory.
    rig.start("coordinator")
    sign_in(page, rig.ready())
    alert = page.get_by_role("alert")

    rig.servers.freeze("store")
    page.goto(f"{rig.web}/#/jobs/{job}")
    expect(alert).to_contain_text("the store has not answered")
    expect(page.get_by_role("heading", level=1)).to_contain_text(f"Job {job}")
    rig.servers.thaw("store")
    expect(page.get_by_role("log")).to_contain_text("loss 1")
    expect(page.locator("figure")).to_be_visible()
    expect(alert).to_be_hidden()

    rig.freeze("coordinator")
    expect(alert).to_contain_text(
        re.compile(r"the coordinator does not answer\. What you see is \d+s old")
    )
    button(page, "Sign out").click()
    expect(alert).to_contain_text("You are still signed in")
    assert fits(page)
    rig.thaw("coordinator")


def test_a_link_that_is_opened_during_an_outage_of_etcd_says_so(make_rig, page):
    rig = make_rig(own_servers=True)
    sign_in(page, rig)
    fresh = rig.client.dashboard()
    rig.servers.freeze("etcd")
    expect(page.get_by_role("alert")).to_contain_text("etcd")
    until(lambda: rig.curl("/jobs").status == 503)
    page.goto(fresh)
    expect(page.locator("body")).to_contain_text("Cannot sign in now")
    rig.servers.thaw("etcd")


def test_a_used_link_does_not_pass_for_a_sign_in(rig, page):
    used = rig.client_for(rig.client.create_token("ann", "user")).dashboard()
    rig.curl(used.removeprefix(rig.web), token=None)
    sign_in(page, rig)
    page.goto(used)
    expect(page.get_by_role("alert")).to_contain_text(
        "has expired. You are still signed in as admin"
    )


def test_over_tls_the_views_and_a_sign_out_outlast_a_fail_over(make_rig, page):
    # To gpuq this spelling is not loopback, although it is to the kernel.
    ports = {name: free_port() for name in ("one", "two")}
    rig = make_rig(
        coordinators={name: {"GPUQ_WEB_LISTEN": f"127.1:{ports[name]}"} for name in ports}
    )
    leader = rig.leader()
    (standby,) = ports.keys() - {leader}
    rig.web = f"https://127.0.0.1:{ports[leader]}"
    rig.add_worker("w")
    job = rig.sh(
        f"echo loss 2; {rig.gate()}; echo loss 1; sleep 600", metrics={"loss": r"loss (\S+)"}
    )
    sign_in(page, rig)
    (signed_out,) = page.context.cookies()
    button(page, "Sign out").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Sign in")
    sign_in(page, rig, f"jobs/{job}")
    expect(page.locator("figcaption", has_text="loss")).to_contain_text("last 2")

    rig.kill(leader)
    until(lambda: rig.leader() == standby)
    rig.start(leader)
    expect(page.get_by_role("alert")).to_contain_text("standing by; the leader is")
    rig.flag("go").touch()
    rig.terminate(standby)
    expect(page.locator("figcaption", has_text="loss")).to_contain_text("last 1")
    expect(page.locator(".log .line")).to_have_text(["attempt 1 began on w", "loss 2", "loss 1"])
    for view, first_cells in (("Compare", ["1"]), ("Usage", ["Total", "admin"])):
        page.get_by_role("navigation", name="Views").get_by_role("link", name=view).click()
        expect(ids(page)).to_have_text(first_cells)
    page.context.add_cookies([signed_out])
    link(page, "Fleet").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Sign in")
