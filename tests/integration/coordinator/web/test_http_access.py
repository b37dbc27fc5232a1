"""HTTP admits whom gRPC does, and a browser's cookie only on gpuq's own page."""

import socket
from datetime import UTC, datetime, timedelta
from http.client import IncompleteRead
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from gpuq_cli.local import certificates
from gpuq_cli.local.cluster import Cluster
from gpuq_coordinator.settings import WebSettings
from gpuq_coordinator.web import page, page_log, routes
from gpuq_sdk import join as joins
from tests.rig import background, until
from tests.rig.curl import curl
from tests.rig.rig import free_port

ROUTES = [*routes.ROUTES, *page.ROUTES, *page_log.ROUTES]
PAGE = ["-H", "Sec-Fetch-Site: same-origin"]


def token_for(rig, name, role):
    return joins.decode(rig.client.create_token(name, role)).token


def sign_in(client):
    return curl(client.dashboard()).headers["set-cookie"].partition(";")[0]


def test_every_route_admits_exactly_its_roles(rig):
    tokens = {None: None, "wrong": "wrong", "admin": rig.join.token}
    tokens |= {role: token_for(rig, role, role) for role in ("user", "worker")}
    for method, path in [*((r.method, r.path) for r in ROUTES), ("GET", "/metrics")]:
        statuses = {
            role: rig.curl(path.replace("{id}", "1"), "-X", method, token=token).status
            for role, token in tokens.items()
        }
        assert statuses.pop(None) == statuses.pop("wrong") == 401
        # A worker's token gets as far as the rule, which finds no review of its own.
        allowed = {"admin"} if path.endswith(("approve", "reject")) else {"admin", "user"}
        assert {role for role in statuses if statuses[role] != 403} == allowed, path


def test_a_user_changes_only_their_own_jobs(rig):
    job, ann = rig.client.submit(["true"], after_any=()).id, token_for(rig, "ann", "user")
    assert rig.curl(f"/jobs/{job}", token=ann).status == 200
    assert "belongs to admin" in rig.curl(f"/jobs/{job}", "-X", "DELETE", token=ann).error
    assert rig.job(job).state == "QUEUED"


def test_a_cookie_changes_nothing_from_another_site_and_can_submit_nothing(rig):
    job, cookie = rig.sh("true"), ["-b", sign_in(rig.client)]
    for foreign in (
        [],
        ["-H", "Origin: https://example.org"],
        ["-H", "Origin: http://127.0.0.1:1"],
        ["-H", "Origin: null"],
        ["-H", "Sec-Fetch-Site: same-site", "-H", f"Origin: {rig.web}"],
    ):
        assert rig.curl(f"/jobs/{job}", "-X", "DELETE", *cookie, *foreign, token=None).status == 403
    assert rig.curl("/jobs", *cookie, "-H", "Sec-Fetch-Site: same-site", token=None).status == 403
    assert rig.curl("/jobs", *cookie, *PAGE, "-d", '{"script": "x"}', token=None).status == 401
    assert [job.state for job in rig.client.jobs()] == ["QUEUED"]
    own = ["-H", f"Origin: {rig.web}"]
    assert (
        rig.curl(f"/jobs/{job}", "-X", "DELETE", *cookie, *own, token=None).json["state"]
        == "CANCELLED"
    )


def test_a_link_works_once_and_its_cookie_outlasts_the_leader_but_not_the_token(rig):
    ann = rig.client_for(rig.client.create_token("ann", "user"))
    link = ann.dashboard()
    cookie, *attributes = curl(link).headers["set-cookie"].split("; ")
    assert {"HttpOnly", "SameSite=Strict"} <= {*attributes}
    assert "set-cookie" not in curl(link).headers

    def get(path, cookie=cookie):
        return rig.curl(path, "-b", cookie, token=None)

    rig.kill("coordinator")
    rig.start("coordinator")
    job = rig.sh("true")
    assert get("/page/summary").json["caller"]["name"] == "ann"
    for forged in (cookie.replace("ann~", "admin~"), cookie.replace("~", "~9", 1), cookie + "é"):
        assert get("/jobs", forged).status == 401
    with background() as pool:
        following = pool.submit(get, f"/jobs/{job}/logs?follow")
        rig.client.revoke_token("ann")
        assert following.result(30).status == get("/jobs").status == 401


def test_a_standby_names_the_leader(make_rig):
    rig = make_rig(coordinators={"one": {}, "two": {}})
    leader = rig.ports[rig.leader()]
    (standby,) = {*rig.ports.values()} - {leader}
    assert rig.client.dashboard().startswith(f"http://127.0.0.1:{leader + 2}/login?")
    assert [curl(f"http://127.0.0.1:{p + 2}/health").status for p in (leader, standby)] == [
        200,
        503,
    ]
    until(
        lambda: (
            f":{leader}" in curl(f"http://127.0.0.1:{standby + 2}/jobs", token=rig.join.token).error
        )
    )


@pytest.mark.parametrize(
    ("host", "dialled", "url"),
    [
        ("127.0.0.1", "localhost:9000", "http://localhost:9002"),
        ("127.0.0.1", "gpuq.example.org:7440", "http://127.0.0.1:7442"),
        ("0.0.0.0", "gpuq.example.org:443", "https://gpuq.example.org:445"),
        ("127.0.0.1.example.org", "[::1]:7440", "https://[::1]:7442"),
    ],
)
def test_the_page_is_beside_the_dialled_port_and_is_tls_beyond_loopback(host, dialled, url):
    assert WebSettings(host, 7442, 2, "").url_beside(dialled) == url


def test_beyond_loopback_it_speaks_only_tls_and_takes_up_a_renewed_certificate(
    make_rig, servers, tmp_path
):
    own, port = Cluster(tmp_path / "own"), free_port()
    own.tls.mkdir(parents=True)
    for name in ("ca.crt", "ca.key"):
        (own.tls / name).write_bytes((servers.cluster.tls / name).read_bytes())
    certificates.ensure(own, "127.0.0.1")
    # To gpuq this spelling is not loopback, although it is to the kernel.
    variables = {
        "GPUQ_WEB_LISTEN": f"127.1:{port}",
        "GPUQ_TLS_CERT": str(own.certificate),
        "GPUQ_TLS_KEY": str(own.key),
    }
    rig = make_rig(coordinators={"coordinator": variables})
    trust = ["--cacert", own.ca]
    assert "Secure" in curl(rig.client.dashboard(), *trust).headers["set-cookie"]
    with socket.create_connection(("127.0.0.1", port), 30) as plain:
        plain.sendall(b"GET /health HTTP/1.0\r\n\r\n")
        assert not plain.recv(100).startswith(b"HTTP")
    certificates.ensure(own, "127.0.0.1", datetime.now(UTC) + timedelta(days=300))
    with pytest.raises(AssertionError, match="not yet valid"):
        curl(f"https://127.0.0.1:{port}/health", *trust)


def test_what_is_not_http_leaves_no_trace_in_the_log(rig):
    with socket.create_connection(("127.0.0.1", rig.config.port + 2), 30) as connection:
        connection.sendall(b"GET / HTTP/1.1\r\nno colon\r\n\r\n")
        assert b" 400 " in connection.recv(100)
    assert "Error" not in rig.log("coordinator")


def test_signing_out_ends_that_cookie_for_good_and_no_other(rig):
    def status(cookie):
        return rig.curl("/jobs", "-b", cookie, token=None).status

    ended, other = sign_in(rig.client), sign_in(rig.client)
    assert rig.curl("/logout", "-X", "POST", "-b", ended, *PAGE, token=None).status == 200
    assert (status(ended), status(other)) == (401, 200)
    rig.kill("coordinator")
    rig.start("coordinator")
    rig.ready()
    assert (status(ended), status(other)) == (401, 200)


def test_a_sign_in_ends_with_its_streams_at_the_sign_out_or_the_browsers_next_sign_in(rig):
    rig.add_worker("w")
    job, cookie = rig.sh("echo started; sleep 600"), sign_in(rig.client)
    for path in ("/logout", rig.client.dashboard().removeprefix(rig.web)):
        request = Request(f"{rig.web}/jobs/{job}/logs?follow=true", headers={"Cookie": cookie})
        with build_opener(ProxyHandler({})).open(request, timeout=30) as stream:
            assert stream.readline() == b"started\n"
            method = "POST" if path == "/logout" else "GET"
            rig.curl(path, "-X", method, "-b", cookie, *PAGE, token=None)
            with pytest.raises((IncompleteRead, ConnectionError)):
                stream.read()
        assert rig.curl("/jobs", "-b", cookie, token=None).status == 401
        cookie = sign_in(rig.client)
