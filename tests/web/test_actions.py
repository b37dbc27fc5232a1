"""Finding workers and jobs, and acting on them."""

import tarfile

import pytest
from playwright.sync_api import expect

from tests.rig import until
from tests.web.steps import button, fits, ids, link, sign_in

pytestmark = pytest.mark.web


def questions(page):
    asked = []
    page.on("dialog", lambda dialog: asked.append(dialog.message))
    return asked


def test_the_idle_and_the_lost_are_found_among_64_gpus_on_as_many_nodes(make_rig, sized):
    rig, page = make_rig(worker_ttl=5), sized
    rig.add_workers("stopped", "killed")
    rig.terminate("stopped")
    rig.kill("killed")
    rig.add_simulated(62, per_node=1)
    rig.client.submit_many(["train"], params={"seed": "1..59"}, gpus=1)
    sign_in(page, rig)
    expect(page.locator(".chip")).to_have_text(["all", "59 busy", "3 idle", "1 lost", "1 left"])
    assert page.evaluate("document.documentElement.scrollHeight / innerHeight") < 2.5 and fits(page)
    for chip, tiles in (("3 idle", ["idle"] * 3), ("1 lost", ["lost"]), ("1 left", ["left"])):
        link(page, chip).click()
        expect(page.locator(".tile .badge")).to_have_text(tiles)
    page.get_by_role("link", name="all", exact=True).click()
    page.get_by_label("Node or class").fill("NODE61")
    page.keyboard.press("Enter")
    expect(page.locator(".node h2 a")).to_have_text(["node61"])


def test_jobs_are_found_as_people_type_and_all_that_match_are_retried_and_cancelled(rig, sized):
    page, ann = sized, rig.client.create_token("ann", "user")
    rig.client_for(ann).submit_many(["true"], name="train-{seed}", params={"seed": "15..19"})
    rig.client.cancel([*range(1, 6), rig.sh("true", name="train-17")])
    asked = questions(page)
    sign_in(page, rig, "jobs", ann)
    for label, typed, found in (
        ("Name", "Train-17", "63"),
        ("Name", " seed=17", "3"),
        ("User", "ann ", "3"),
        ("Name", "", "54321"),
    ):
        page.get_by_label(label).fill(typed)
        page.keyboard.press("Enter")
        expect(ids(page)).to_have_text(list(found))
    page.goto(f"{rig.web}/#/jobs?search=train")
    button(page, "Retry these").click()
    expect(page.locator("tbody .badge")).to_have_text(["cancelled", *["queued"] * 5])
    button(page, "Cancel these").click()
    expect(page.locator("tbody .badge")).to_have_text(["cancelled"] * 6)
    assert asked == ["Retry jobs 1-5?", "Cancel jobs 1-5? Output is kept."] and fits(page)
    ids(page).get_by_role("link", name="4").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Job 4: train-18")


def test_a_double_click_acts_once_and_a_refusal_goes_away(rig, page):
    for name in "ab":
        rig.add_worker(name, "--require-approval", "--approval-timeout", "10m")
    job = rig.sh("true")
    rig.sh("true", after=rig.sh("true", after=job))
    rig.sh("true", after_any=job)
    asked = questions(page)
    sign_in(page, rig, f"jobs/{job}")
    button(page, "Reject").hover()
    page.mouse.down()
    page.mouse.up()
    expect(page.locator("[data-key=Attempts] .badge")).to_have_text(["rejected", "pending review"])
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    button(page, "Cancel").click()
    expect(page.locator("[data-key=state] .badge")).to_have_text("cancelled")
    assert rig.outcomes(job) == ["REJECTED", "CANCELLED"]
    assert asked == [
        "Cancel job 1? Output is kept. This also fails jobs 2-3, which cannot start otherwise."
    ]

    page.route(
        "**/retry", lambda route: route.fulfill(status=409, json={"error": {"message": "no"}})
    )
    button(page, "Retry").click()
    expect(page.get_by_role("alert")).to_have_text("Refused: no.")
    expect(page.get_by_role("alert")).to_be_hidden()


def test_after_a_crash_in_mid_save_each_checkpoint_has_its_link(rig, sized):
    rig.add_worker("w")
    script = f"echo whole > output/model.bin; {rig.gate()}; echo torn > output/model.bin; false"
    job = rig.sh(script, checkpoint_every=1)
    until(lambda: rig.job(job).checkpoint)
    rig.flag("go").touch()
    sign_in(sized, rig, f"jobs/{job}")
    rows = sized.locator("[data-key=Checkpoints] tbody tr")
    expect(rows).to_contain_text(["a save may be cut off", "a whole save"])
    for row, content in ((0, b"torn\n"), (1, b"whole\n")):
        with sized.expect_download() as download:
            rows.nth(row).get_by_role("link").click()
        with tarfile.open(download.value.path()) as tar:
            assert tar.extractfile("model.bin").read() == content
    assert fits(sized)
