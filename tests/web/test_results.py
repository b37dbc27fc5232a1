"""Curves, the comparison of runs, usage and lost time on the page."""

import re
import signal

import pytest
from playwright.sync_api import expect

from gpuq_sdk.contract.units import format_duration
from tests.integration.coordinator.api.test_results import LOSS, train_past_a_save
from tests.rig import until
from tests.web.steps import fits, ids, link, sign_in

pytestmark = pytest.mark.web

HAS_A_CURVE = """canvas => {
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  return data.some((blue, i) => i % 4 === 2 && data[i + 1] > 200 && Math.abs(blue - data[i - 2]) > 100);
}"""


def test_a_loss_shows_in_the_curve_the_timeline_and_the_usage(make_rig, sized):
    rig, page, (first, second) = (
        make_rig(worker_ttl=4),
        sized,
        ("ip-172-31-40-117", "ip-172-31-44-203"),
    )
    rig.add_worker(f"{first}-cpu", "--price=360", node=first)
    job = train_past_a_save(rig, name="train", metrics=LOSS)
    sign_in(page, rig, f"jobs/{job}")
    expect(page.locator("figcaption", has_text="loss")).to_have_text("losslast 45")
    until(lambda: rig.job(job).checkpoint)
    rig.add_worker(f"{second}-cpu", node=second)
    rig.signal_node(f"{first}-cpu", signal.SIGKILL)
    rig.kill(f"{first}-cpu")
    lost = rig.wait(job).attempts[0]
    expect(page.locator("figcaption", has_text="loss")).to_have_text("losslast 60")
    expect(
        page.locator("figure[data-saves='1'][data-restarts='1']", has_text="loss")
    ).to_be_visible()
    expect(page.locator("[data-key=lost]")).to_contain_text("in 1 restart")
    expect(page.locator("[data-key=verdict]")).to_contain_text("Attempt 2: unchecked (it has read")
    assert page.locator("canvas").first.evaluate(HAS_A_CURVE) and fits(page)

    rig.client.forget(first)
    link(page, "Timeline").click()
    bar = page.locator("a.bar.LOST")
    expect(bar).to_have_attribute(
        "title", re.compile(f"; {format_duration(lost.lost_seconds)} lost")
    )
    expect(bar.locator(".save")).to_have_count(1)
    share = (lost.finished_at - lost.unsaved_since) / (lost.finished_at - lost.started_at)
    hatched = bar.evaluate("bar => bar.querySelector('.lost').offsetWidth / bar.clientWidth")
    assert hatched == pytest.approx(share, abs=0.15) and share < 0.95
    expect(page.locator(".name")).to_have_text([f"{second}-cpu", f"{first}-cpu"])
    assert page.locator(".name").evaluate_all(
        "all => all.every(e => e.scrollWidth <= e.clientWidth)"
    )
    assert fits(page)

    rig.client.remove(job)
    link(page, "Usage").click()
    link(page, "by node").click()
    row = page.locator("tbody tr", has_text=first)
    expect(row).to_contain_text(f"${lost.cost:.2f}")
    expect(row).to_contain_text("%)")
    assert fits(page)


def test_a_sweep_is_compared_and_sorted_and_its_names_stay_text(rig, sized):
    page, markup = sized, "<img src=x onerror=alert(1)>"
    rig.add_worker("w")
    metrics = LOSS | {markup: r"acc (\S+)", "__proto__": r"acc (\S+)"}
    command = [
        "bash",
        "-c",
        "echo loss 20; echo loss 0 acc 1; echo loss {v} acc $((GPUQ_JOB_ID % 3))",
    ]
    params = {"v": "10,nan,9,1e300", "note": [markup]}
    rig.client.wait_all(
        rig.client.submit_many(command, name=markup, params=params, metrics=metrics)
    )
    sign_in(page, rig, "jobs/1")
    expect(page.locator("figure")).to_have_count(3)
    link(page, "Compare its sweep").click()
    expect(ids(page)).to_have_text(["3", "1", "4", "2"])
    expect(page.locator("figure")).to_have_attribute("data-curves", "4")
    page.get_by_role("columnheader", name="loss").get_by_role("link").click()
    expect(ids(page)).to_have_text(["4", "1", "3", "2"])
    page.get_by_role("link", name="log", exact=True).click()
    page.get_by_label("Metric").select_option(markup)
    expect(page.locator("figcaption b")).to_have_text(markup)
    expect(ids(page)).to_have_text(["3", "1", "4", "2"])
    assert page.locator("canvas").evaluate(HAS_A_CURVE)
    page.get_by_label("Name or param").fill("V=9")
    page.keyboard.press("Enter")
    expect(ids(page)).to_have_text(["3"])
    page.locator(".u-over").hover()
    expect(page.locator("figcaption")).to_contain_text("at step")
    assert page.locator("main img").count() == 0 and fits(page)
