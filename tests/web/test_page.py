import http.server
import re
import tarfile
import threading
from contextlib import closing

import pytest
from playwright.sync_api import expect

from gpuq_sdk.contract.units import GIB
from tests.rig import until
from tests.rig.gpus import H100
from tests.rig.providers import Vast
from tests.web.steps import button, ids, link, sign_in

pytestmark = pytest.mark.web


def test_the_link_signs_in_once_and_the_page_loads_nothing_from_outside(rig, page):
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(rig.web)
    expect(page.locator("main")).to_contain_text("gpuqctl dashboard")
    page.goto(url := rig.json("dashboard")["url"])
    expect(page.locator("main")).to_contain_text("No worker has joined")
    button(page, "Sign out").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Sign in")
    page.goto(url)
    expect(page.locator("main")).to_contain_text("has been used")
    assert all(each.startswith(rig.web) for each in asked)


def test_the_page_goes_on_after_an_answer_that_breaks_off(rig, page):
    sign_in(page, rig, "jobs")
    page.route("**/page/summary", lambda route: route.fulfill(body='{"now": '))
    expect(page.get_by_role("alert")).to_contain_text("broke off")
    page.unroute("**/page/summary")
    rig.sh("true")
    expect(ids(page)).to_have_text(["1"])


def test_the_fleet_shows_each_gpu_as_it_changes(rig, page):
    gpus = rig.add_node("box", H100, H100)
    sign_in(page, rig)
    expect(page.locator(".tile .badge")).to_have_text(["idle", "idle"])
    rig.sh("sleep 600", name="train", worker="box-gpu1")
    gpus.set(1, load=97, used=60 * GIB)
    expect(page.locator(".tile").nth(1)).to_have_text("gpu1busy1 trainuse97%mem60/80G")
    link(page, "1 train").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Job 1: train")


def test_a_job_moves_to_another_worker_while_its_log_is_followed(make_rig, page, tmp_path):
    rig = make_rig(worker_ttl=3)
    rig.add_worker("a")
    steps = f"echo on $GPUQ_WORKER; echo saved > output/state; {rig.gate()}; echo later; sleep 600"
    job = rig.sh(steps, name="train", checkpoint_every=1)
    sign_in(page, rig, f"jobs/{job}")
    log = page.get_by_role("log")
    expect(log).to_contain_text("on a")
    expect(link(page, "Download checkpoint 1 (")).to_be_visible()
    rig.add_worker("b")
    rig.kill("a")
    expect(log).to_contain_text(
        re.compile("on a.*ended: LOST.*may be missing.*began on b.*on b", re.S)
    )
    expect(page.locator("[data-key=Attempts] .badge")).to_have_text(["lost", "running"])

    rig.kill("coordinator")
    expect(page.get_by_role("alert")).to_contain_text("Not up to date")
    rig.start("coordinator")
    rig.flag("go").touch()
    expect(log).to_contain_text("later")
    assert log.inner_text().count("on b\n") == 2
    expect(page.get_by_role("alert")).to_be_hidden()

    with page.expect_download() as download:
        link(page, "Download checkpoint 1 (").click()
    with tarfile.open(download.value.path()) as tar:
        assert tar.extractfile("state").read() == b"saved\n"

    link(page, "Timeline").click()
    expect(page.locator(".row[data-key=a] .bar")).to_have_class(re.compile("LOST"))
    expect(page.locator(".row[data-key=b] .bar")).to_have_attribute(
        "title", re.compile("attempt 2: running")
    )
    page.locator(".row[data-key=a] .bar").focus()
    expect(page.locator(".bar.marked")).to_have_count(2)


def test_a_job_is_read_approved_cancelled_retried_and_rejected_by_keyboard(rig, page, tmp_path):
    def press(name):
        expect(button(page, name)).to_be_visible()
        for _ in range(30):
            page.keyboard.press("Tab")
            if page.evaluate("document.activeElement.textContent") == name:
                break
        # The focus must outlast a refresh.
        for _ in range(2):
            with page.expect_response(f"**/page/jobs/{job}"):
                pass
        expect(button(page, name)).to_be_focused()
        page.keyboard.press("Enter")

    rig.add_worker("w", "--require-approval", "--approval-timeout", "10m")
    (script := tmp_path / "train.sh").write_text("echo attempt $GPUQ_ATTEMPT ran; sleep 600")
    job = rig.client.submit(script=script, secrets={"KEY": "never-shown"}).id
    sign_in(page, rig, f"jobs/{job}")
    expect(page.locator("dl")).to_contain_text("sleep 600")
    assert "never-shown" not in rig.curl(f"/page/jobs/{job}").body.decode()
    state = page.locator("[data-key=state] .badge")
    press("Approve")
    expect(page.get_by_role("log")).to_contain_text("attempt 1 ran")
    press("Cancel")
    expect(state).to_have_text("cancelled")
    press("Retry")
    press("Reject")
    expect(state).to_have_text("queued")
    assert rig.outcomes(job) == ["CANCELLED", "REJECTED"]


def test_a_user_is_offered_no_change_to_another_users_job(rig, page):
    job = rig.sh("true")
    sign_in(page, rig, f"jobs/{job}", rig.client.create_token("ann", "user"))
    expect(page.locator("[data-key=state]")).to_contain_text("no worker is connected")
    expect(button(page, "Cancel")).to_have_count(0)
    rig.client.revoke_token("ann")
    expect(page.get_by_role("heading", level=1)).to_have_text("Sign in")


def test_names_and_logs_stay_text(rig, page):
    name, markup = "<script>alert(1)</script>", "<img src=x onerror=alert(2)><b>&amp;</b>"
    rig.add_worker("w")
    source = f"""
import os, time
print({markup!r}, "\\x1b[31mred\\x1b[0m \\x1b]0;title\\x07 \\u202eback", os.environ["KEY"])
print(*(f"\\rstep {{i}}" for i in range(100_000)), sep="", end="")
time.sleep(600)
"""
    job = rig.py(source, name=name, env={"A": markup}, secrets={"KEY": "never-shown"})
    sign_in(page, rig)
    expect(page.locator(".tile")).to_contain_text(name)
    link(page, "Timeline").click()
    expect(page.locator("a.bar")).to_have_attribute("title", re.compile(re.escape(name)))
    link(page, "Jobs").click()
    link(page, name).click()
    expect(page.get_by_role("heading", level=1)).to_have_text(f"Job {job}: {name}")
    shown = f"{markup} red  \\u202eback ***"
    expect(page.locator(".log .line")).to_have_text(["attempt 1 began on w", shown, "step 99999"])
    assert page.locator("main script, main img, main b").count() == 0
    assert "never-shown" not in page.content()
    page.goto(f"{rig.web}/jobs/{job}/logs")
    assert page.locator("img").count() == 0


def test_a_runaway_log_keeps_its_end_and_its_job_can_be_cancelled(rig, page):
    rig.add_worker("w")
    job = rig.sh(f"echo ready; {rig.gate()}; seq 2000000; sleep 600")
    sign_in(page, rig, f"jobs/{job}")
    expect(page.get_by_role("log")).to_contain_text("ready")
    rig.flag("go").touch()
    expect(page.get_by_role("log")).to_contain_text("1999999\n2000000")
    expect(page.locator(".log .line")).to_have_count(2000)
    expect(page.get_by_text("Earlier lines are left out")).to_be_attached()
    button(page, "Cancel").click()
    expect(page.locator("[data-key=state] .badge")).to_have_text("cancelled")


def test_another_site_cannot_use_the_cookie(rig, page):
    rig.client.cancel(cancelled := rig.sh("true"))
    queued = rig.sh("true")
    sign_in(page, rig)
    attack = f"""<form method=post action={rig.web}/jobs/{cancelled}/retry><button>Go</button></form>
    <script>fetch("{rig.web}/jobs/{queued}", {{method: "DELETE", credentials: "include"}})
    .finally(() => document.title = "tried").catch(() => 0)</script>"""

    class Site(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(f"HTTP/1.0 200 OK\r\nContent-Type: text/html\r\n\r\n{attack}".encode())

    # On another port of the same host, to which the browser does send the cookie.
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Site) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        try:
            page.goto(f"http://127.0.0.1:{site.server_port}/")
            expect(page).to_have_title("tried")
            button(page, "Go").click()
            expect(page.locator("body")).to_contain_text("gpuq's own page")
        finally:
            site.shutdown()
    assert [job.state for job in rig.client.jobs()] == ["CANCELLED", "QUEUED"]


def test_ten_thousand_jobs_are_paged_and_filtered_and_every_view_fits_a_phone(rig, page):
    rig.add_simulated(64)
    rig.client.submit_many(["train"], name="train-{seed}", params={"seed": "1..10000"})
    until(lambda: rig.client.cluster().running_jobs == 64)
    sign_in(page, rig, "jobs")
    expect(ids(page)).to_have_text([str(i) for i in range(10_000, 9950, -1)])
    expect(page.locator("tbody tr").first).to_contain_text("all 64 workers that fit are busy")
    for label, first in (("Next", 9950), ("Next", 9900), ("Previous", 9950), ("First", 10_000)):
        link(page, label).last.click()
        expect(ids(page).first).to_have_text(str(first))
    link(page, "train-9955").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Job 9955: train-9955")
    page.go_back()
    expect(link(page, "train-9955")).to_be_in_viewport()
    expect(link(page, "train-9955")).to_be_focused()
    link(page, "9,936 queued").click()
    expect(ids(page).first).to_have_text("65")
    page.get_by_label("Name").fill("-777")
    page.keyboard.press("Enter")
    expect(ids(page)).to_have_text(["777", *map(str, range(7770, 7780))])
    rig.client.cancel(777)
    expect(ids(page).first).to_have_text("7770")
    expect(page.get_by_label("Name")).to_be_focused()

    page.set_viewport_size({"width": 360, "height": 700})
    for view, part, count in (
        ("fleet", ".tile", 64),
        ("timeline", "a.bar", 64),
        ("jobs", "tbody tr", 50),
        ("jobs/1", "dl", 1),
    ):
        page.goto(f"{rig.web}/#/{view}")
        expect(page.locator(part)).to_have_count(count)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, view


def test_the_fleet_shows_a_pool_and_the_timeline_keeps_its_departed_worker(
    make_rig, page, archive, tmp_path
):
    with closing(Vast(tmp_path / "vast")) as vast:
        rig = make_rig(coordinators={"coordinator": vast.variables})
        vast.asks = [vast.asks[0] | {"gpu_name": "<b>4090</b>"}]
        vast.faults["create"].append("hang before")
        rig.client.add_pool("spot", provider="vast", max_nodes=2, max_price=1, budget=5, idle=1)
        job = rig.sh("true", name="train")
        sign_in(page, rig)
        expect(page.locator(".pool")).to_contain_text("1 of 2 machines")
        expect(page.locator(".pool .tile")).to_contain_text("1 x <b>4090</b> at $0.2")
        vast.usual_fault = {"destroy": "error"}.get
        vast.go_on.set()
        rig.wait(job)
        expect(page.locator(".pool .danger")).to_contain_text("may still cost money")
        page.goto(f"{rig.web}/#/timeline")
        expect(page.locator(".name.DEPARTED").first).to_contain_text("spot-")
        expect(page.locator("a.bar.COMPLETED")).to_have_count(1)
