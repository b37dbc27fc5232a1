"""Notifications through the real Apprise, to receivers on loopback."""

import asyncio
from contextlib import closing

import pytest

from gpuq_coordinator.leader import courier
from gpuq_sdk.errors import InvalidArgumentError
from gpuq_sdk.v1.snapshot_service_pb2 import Reach
from tests.rig import until
from tests.rig.receiver import Receiver
from tests.rig.sources import Site


@pytest.fixture
def receiver():
    with closing(Receiver()) as started:
        yield started


def test_a_failure_and_a_sweep_are_told_across_a_fail_over_with_no_secret(rig, receiver):
    rig.add_worker("a")
    assert "does not know this URL" in rig.ctl("notify", "add", "nosuch://x", expect=2).stderr
    assert "no event 'done'" in rig.ctl("notify", "add", receiver.url, "--on=done", expect=2).stderr
    with closing(Receiver()) as hanging:
        hanging.status, receiver.status = None, 503
        for each in (hanging, receiver):
            rig.ctl("notify", "add", "-", input=each.url + "\n")
        script = "echo @everyone $A $API_KEY https://u:pass@h/x?sig=hush; python -c '1/0'"
        variables = {"secrets": {"A": "the-secret"}, "env": {"API_KEY": "plain-key"}}
        rig.wait(rig.sh(script, name="doomed <!channel>", **variables))
        until(lambda: "503" in rig.client.receivers()[1].trouble)
        listed = rig.ctl("notify", "list").stdout
        assert "json://127.0.0.1" in listed and "secret-path" not in listed + rig.log("coordinator")
        rig.kill("coordinator")
        receiver.status = 200
        rig.start("coordinator")
        (told,) = until(lambda: receiver.about("Job 1 (doomed <\u200b!channel>) has failed"))
        assert "exited with code 1: ZeroDivisionError" in told and "Traceback" in told
        assert "@\u200beveryone *** *** https://***h/x?***" in told

        script = "echo val_loss {v} iou_loss -{v}; [ {v} != 0 ] || exit 7"
        metrics = {name: rf"{name} (\S+)" for name in ("val_loss", "iou_loss")}
        options = {"params": {"v": "3,0,1,2"}, "metrics": metrics, "name": "grid"}
        rig.client.submit_many(["sh", "-c", script], **options)
        (told,) = until(lambda: receiver.about("Jobs 2-5 (grid) have ended"))
        assert "3 completed, 1 failed" in told and "Best: job 4 (v=1), with val_loss 1" in told
        assert "First failure: job 3 (v=0): exited with code 7" in told
        assert len(receiver.heard) == 2 and rig.client.receivers()[0].waiting == 2
        rig.ctl("notify", "rm", 1)
    assert "sent" in rig.ctl("notify", "test").stdout and not rig.etcd_count("outbox/")


def test_a_users_receiver_reaches_no_private_host_and_reads_no_file(make_rig, receiver):
    with closing(Receiver()) as hidden:
        rig = make_rig(allow_host=receiver.address)
        ann = rig.client_for(rig.client.create_token("ann", "user"))
        with pytest.raises(InvalidArgumentError, match="--allow-host"):
            ann.add_receiver(hidden.url)
        # This name is not looked up when it is added, so the check of each connection must refuse it.
        ann.add_receiver(hidden.url.replace("127.0.0.1", "2130706433"))
        ann.add_receiver(receiver.url)
        (file := rig.folder / "keys.json").write_text(
            '{"title": "the keys", "message": "the keys"}'
        )
        ann.add_receiver(f"workflow://{receiver.address}/flow/sign?template={file}")
        refused, allowed, with_file = ann.test_receivers()
        assert "private address" in refused.trouble and not hidden.calls
        assert with_file.trouble and not allowed.trouble and receiver.calls == 1
        rig.client.revoke_token("ann")
        assert not rig.etcd_count("receivers/")


def test_a_proxy_leads_a_users_receiver_to_no_private_host(monkeypatch):
    with closing(Site()) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        message = courier.Message("title", "body", is_good=True)
        outcome = asyncio.run(courier.send("json://2130706433:1/x", Reach(), [message]))
    assert "private address" in outcome.trouble
