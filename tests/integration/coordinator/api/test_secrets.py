"""Secrets and variables rest encrypted, and no job is lost with their key."""

import gzip
import secrets
from dataclasses import replace

import pytest

from gpuq_sdk.errors import InvalidArgumentError, StateError
from tests.rig import until
from tests.rig.rig import contents

SHOWS = "echo $TOKEN $NOTE | rev"
VALUES = {"secrets": {"TOKEN": "dummy-token"}, "env": {"NOTE": "dummy-note"}}
SHOWN = "dummy-token dummy-note"[::-1] + "\n"


def restart_with(rig, *keys):
    (file := rig.folder / "keys").write_text("\ufeff" + "\r\n".join(keys))
    part = rig.parts["coordinator"]
    rig.kill("coordinator")
    rig.start(replace(part, env=part.env | {"GPUQ_SECRET_KEY_FILE": str(file) if keys else ""}))
    rig.ready()


def test_a_stored_secret_serves_only_its_users_jobs_and_gives_way_to_the_shell(rig):
    rig.add_worker("w")
    ann, bob = ({"GPUQ_JOIN": rig.client.create_token(name, "user")} for name in ("ann", "bob"))
    submit = [
        "submit",
        "--follow",
        "--secret",
        "TOKEN",
        "--",
        "sh",
        "-c",
        "echo $TOKEN; echo $TOKEN | rev",
    ]
    rig.ctl("secret", "set", "TOKEN", input="\ufeffdummy-stored\r\n", env=ann)
    masked, backwards = rig.ctl(*submit, env=ann).stdout.split()
    assert "dummy" not in masked and backwards == "dummy-stored"[::-1]
    assert "llehs" in rig.ctl(*submit, env=ann | {"TOKEN": "dummy-shell"}).stdout
    assert "gpuqctl secret set TOKEN" in rig.ctl(*submit, env=bob, expect=None).stderr
    rig.kill("coordinator")
    rig.start("coordinator")
    assert [rig.ctl("secret", "list", "-q", env=each).stdout for each in (ann, bob)] == [
        "TOKEN\n",
        "",
    ]
    assert "no secret named" in rig.ctl("secret", "rm", "TOKEN", env=bob, expect=1).stderr
    rig.ctl("secret", "rm", "TOKEN", env=ann)
    assert rig.json("secret", "list", env=ann) == []


def test_bad_secrets_are_refused_without_being_shown(cluster):
    for arguments, text, says in [
        (["A=dummy"], "", "only the name"),
        (["A", "dummy"], "", "only the name"),
        (["A"], "\n", "is empty"),
        (["A"], "dummy" * 20_000, "64"),
        (["a-b"], "dummy", "not a variable name"),
        (["GPUQ_JOB_ID"], "dummy", "sets GPUQ_JOB_ID itself"),
    ]:
        done = cluster.ctl("secret", "set", *arguments, input=text, expect=None)
        assert done.returncode and says in done.stderr and "dummy" not in done.stderr
    with pytest.raises(InvalidArgumentError, match="--env and --secret"):
        cluster.sh("true", env={"UNSET": "1"}, secrets=["UNSET"])


def test_no_value_is_in_etcds_files_or_a_backup_and_a_restore_needs_the_key(make_rig):
    rig = make_rig(own_servers=True)
    job = rig.sh(SHOWS, **VALUES)
    rig.client.set_secret("STORED", "dummy-stored")
    rig.client.backup(backup := rig.folder / "backup")
    stored = [gzip.decompress(backup.read_bytes()), *contents(rig.servers.folder / "etcd").values()]
    assert any(b"TOKEN" in each for each in stored) and not any(
        b"dummy-" in each for each in stored
    )

    rig.kill("coordinator")
    rig.empty_etcd()
    restart_with(rig, other := secrets.token_hex(24))
    warning = rig.ctl("restore", backup).stderr
    assert f"secrets of job {job}, and to 1 stored secret" in warning
    rig.add_worker("w", join=rig.client.create_token("new", "worker"))
    assert rig.wait(rig.sh("true")).state == "COMPLETED" and rig.job(job).reason == "KEY_MISSING"
    assert [each.locked for each in rig.client.secrets()] == [True]
    with pytest.raises(StateError, match="give NOTE, TOKEN again"):
        rig.client.rerun(job)
    (again,) = rig.client.rerun(job, **VALUES)
    assert rig.output(rig.wait(again.id).id) == SHOWN

    restart_with(rig, other, rig.servers.cluster.secret("key"))
    assert rig.output(rig.wait(job).id) == SHOWN
    restart_with(rig, other)  # All has been sealed again with the first key.
    assert rig.job(job).spec.env["NOTE"] == "dummy-note" and not rig.client.secrets()[0].locked


@pytest.mark.parametrize("keys", [(), ("w" * 32,)], ids=["missing", "wrong"])
def test_a_missing_or_wrong_key_is_said_at_the_start_and_loses_no_job(rig, keys):
    rig.add_worker("w")
    running = rig.sh(f"echo started; {rig.gate()}; {SHOWS}", **VALUES)
    waiting = rig.sh(SHOWS, **VALUES)
    until(lambda: rig.output(running))
    restart_with(rig, *keys)
    (line,) = (each for each in rig.log("coordinator").splitlines() if "lacks the key" in each)
    assert "--secret-key-file" in line and "lacks the key" in rig.ctl("doctor", expect=1).stdout
    rig.flag("go").touch()
    assert rig.output(rig.wait(running).id).endswith(SHOWN)
    rig.client.update(waiting, priority=3)
    assert rig.job(waiting).reason == "KEY_MISSING"
    restart_with(rig, rig.servers.cluster.secret("key"))
    assert rig.output(rig.wait(waiting).id) == SHOWN


def test_without_a_key_only_secrets_are_refused_and_variables_are_sealed_later(make_rig):
    rig = make_rig(own_servers=True, coordinators={"coordinator": {"GPUQ_SECRET_KEY_FILE": ""}})
    for refused in (lambda: rig.sh("true", **VALUES), lambda: rig.client.set_secret("A", "dummy")):
        with pytest.raises(StateError, match="--secret-key-file"):
            refused()
    job = rig.sh("true", env={"NOTE": "dummy-note"})
    database = rig.servers.folder / "etcd/member/snap/db"
    until(lambda: b"dummy-note" in database.read_bytes())
    restart_with(rig, secrets.token_hex(24))
    until(lambda: b"dummy-note" not in database.read_bytes())
    assert rig.job(job).spec.env["NOTE"] == "dummy-note"
    until(lambda: not (rig.servers.folder / "etcd-copy.db").exists())


def test_a_key_file_that_holds_no_key_is_refused_in_one_line(rig):
    (file := rig.folder / "short").write_text("short\n")
    part = rig.parts["coordinator"]
    rig.start(replace(part, name="second", env=part.env | {"GPUQ_SECRET_KEY_FILE": str(file)}))
    assert rig.exit_code("second") == 2
    (line,) = rig.log("second").splitlines()
    assert "openssl rand" in line
