"""What the page shows of jobs while they run, and of what has gone wrong."""

import os
import re
import signal
from contextlib import closing

import pytest
from playwright.sync_api import expect

from gpuq_host.supervision import Part
from tests.rig import until
from tests.rig.providers import Vast
from tests.rig.rig import free_port, is_listening
from tests.web.steps import button, fits, ids, link, sign_in

pytestmark = pytest.mark.web
PROXY = """{user} daemon off; master_process off; pid {folder}/pid; events {{}}
http {{
  access_log off; client_body_temp_path {folder}; proxy_temp_path {folder};
  fastcgi_temp_path {folder}; uwsgi_temp_path {folder}; scgi_temp_path {folder};
  server {{
    listen 127.0.0.1:{port} ssl; http2 on; ssl_certificate {certificate}; ssl_certificate_key {key};
    location / {{ proxy_pass {target}; proxy_set_header Host $http_host; }}
  }}
}}"""


def test_an_open_plot_and_an_open_log_follow_their_job(cluster, page):
    first = "echo loss 0.30000001; echo loss 0.30000003"
    bars = "for i in 1 2 3; do printf '\\r%0300d' $i; done; printf '\\n\\033[H\\033[2J\\033[3Jcleared\\n'"
    script = f"{first}; {cluster.gate()}; {bars}; seq -f 'loss %g' 98; {cluster.gate('end')}"
    job = cluster.sh(script, metrics={"loss": r"loss (\S+)"})
    sign_in(page, cluster, f"jobs/{job}")
    figure = page.locator("figure", has_text="loss")
    expect(figure).to_have_attribute("data-last-step", "2")
    low, high = (float(figure.get_attribute(f"data-{end}")) for end in ("lowest", "highest"))
    assert 0.3 < low < 0.30000001 and 0.30000003 < high < 0.30000004
    expect(page.locator("figure", has_text="node/ram")).to_contain_text("GiB")
    cluster.flag("go").touch()
    expect(figure).to_have_attribute("data-last-step", "100")
    expect(page.get_by_role("log")).to_contain_text("loss 98")
    live = page.get_by_role("log").inner_text()
    assert "loss 0.30000001" in live and live.count("0" * 200) == 1
    page.reload()
    expect(page.get_by_role("log")).to_contain_text("loss 98")
    assert page.get_by_role("log").inner_text().split() == live.split()


def test_compare_has_every_run_and_remembers_the_readers_choice(rig, page):
    rig.add_worker("w")
    metrics = {name: rf"\b{name} (\S+)" for name in ("iou_loss", "loss", "mAP")}
    script = "[ {v} = 0 ] || echo iou_loss 1 loss {v} mAP {v}; [ {v} -gt 1 ] || python -c '{v}/0'"
    sweep = rig.client.submit_many(["sh", "-c", script], params={"v": "0..53"}, metrics=metrics)
    rig.client.wait_all(sweep)
    sign_in(page, rig, "compare")
    expect(page.locator("figcaption b")).to_have_text("loss")
    expect(ids(page)).to_have_text([*map(str, range(3, 55)), "2", "1"])
    with page.expect_download() as download:
        link(page, "Download CSV").click()
    assert len(download.value.path().read_text().splitlines()) == 1 + 53
    page.get_by_label("Metric").select_option("mAP")
    expect(ids(page).first).to_have_text("54")
    page.get_by_role("columnheader", name="mAP").get_by_role("link").click()
    expect(ids(page).first).to_have_text("3")
    link(page, "Jobs").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Jobs 54 jobs")
    link(page, "Compare").click()
    expect(page.locator("figcaption b")).to_have_text("mAP")
    expect(ids(page).first).to_have_text("3")

    page.goto(f"{rig.web}/#/jobs?ids=2")
    expect(page.locator("tbody")).to_contain_text("code 1: ZeroDivisionError")
    sign_in(page, rig, "jobs?search=v%3D1", join=rig.client.create_token("ann", "user"))
    expect(ids(page)).to_have_text(["2"])
    page.get_by_label("Name or param").fill("")
    expect(page.get_by_role("heading", level=1)).to_have_text("Jobs 54 jobs")
    page.goto(f"{rig.web}/#/jobs?ids=1-54")
    expect(link(page, "Compare these")).to_be_visible()
    expect(button(page, "Retry these")).to_be_hidden()
    page.goto(f"{rig.web}/#/timeline?seconds=604800&find=nothing")
    expect(page.locator("main")).to_contain_text("No worker matches")
    expect(page.locator(".axis span").nth(2)).to_have_text("\N{MINUS SIGN}6d")


def test_a_rented_node_is_marked_a_frozen_one_too_and_its_jobs_outlast_it(
    make_rig, tmp_path, archive, sized
):
    with closing(Vast(tmp_path / "vast")) as cloud:
        rig, page = make_rig(coordinators={"coordinator": cloud.variables}, worker_ttl=4), sized
        rig.client.add_pool("spot", max_nodes=1, max_price=1, budget=25, **cloud.pool)
        job = rig.sh("[ $GPUQ_ATTEMPT = 2 ] || sleep 600", lost_after=600)
        sign_in(page, rig)
        expect(page.locator(".rental")).to_contain_text(
            re.compile(r"rented by spot · \$0\.\d+/h · for \d")
        )
        expect(page.locator(".tile.BUSY")).to_be_visible()
        assert page.locator(".pool h2 span").evaluate(
            "e => e.getBoundingClientRect().right <= innerWidth"
        )
        assert page.locator(".pool h2 span").evaluate(
            "e => e.scrollWidth <= e.offsetWidth"
        ) and fits(page)
        address = page.locator(".nodes h2 a").get_attribute("href")
        (machine,) = cloud.billed
        cloud.signal(machine.id, signal.SIGSTOP)
        expect(page.locator(".tile.SILENT, .tile.LOST")).to_contain_text("silent")
        rig.add_worker("own")
        cloud.end(machine)
        assert rig.wait(job).worker == "own"
        until(lambda: rig.client.nodes(departed=True))
        page.goto(f"{rig.web}/{address}")
        expect(ids(page)).to_have_text([str(job)])


def test_a_proxys_502_over_http2_is_an_outage_and_a_revoked_link_says_so(rig, page):
    cluster, port = rig.servers.cluster, free_port()
    files = {"certificate": cluster.certificate, "key": cluster.key}
    (settings := rig.folder / "proxy.conf").write_text(
        PROXY.format(
            user="" if os.getuid() else "user root root;",
            folder=rig.folder,
            port=port,
            target=rig.web,
            **files,
        )
    )
    rig.start(Part("proxy", [rig.config.nginx_program, "-e", "stderr", "-c", str(settings)], {}))
    until(lambda: is_listening(port))
    revoked = rig.client_for(rig.client.create_token("ann", "user")).dashboard()
    rig.client.revoke_token("ann")
    page.goto(revoked)
    expect(page.locator("main")).to_contain_text("has been revoked")
    page.goto(rig.client.dashboard().replace(rig.web, f"https://127.0.0.1:{port}"))
    expect(button(page, "Sign out")).to_be_visible()
    assert page.evaluate("performance.getEntriesByType('navigation')[0].nextHopProtocol") == "h2"
    rig.kill("coordinator")
    expect(page.get_by_role("alert")).to_contain_text("does not answer (HTTP 502)")
