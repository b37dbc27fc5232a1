"""The embedded cluster's part in renting: it keeps the provider's key, and `down` releases machines."""

import os
import signal
from contextlib import closing
from pathlib import Path

from tests.rig import until
from tests.rig.providers import Vast
from tests.rig.providers.vast import KEY
from tests.rig.rig import free_port


def test_up_remembers_the_key_for_the_coordinator_alone_and_down_releases_the_machines(
    home, archive
):
    with closing(Vast(home.folder / "vast")) as vast:
        home.ctl("up", "--port", free_port(), "--workers", 1, env=vast.variables)
        assert KEY not in home.ctl("submit", "--follow", "--", "env").stdout
        home.ctl("pool", "add", "spot", "--provider", "vast", "--max-nodes", 2, "--max-price", "$1")
        home.ctl("submit", "--class", "spot", "--", "sh", "-c", "echo x > output/x; sleep 600")
        until(lambda: home.json("status", 2)[0]["state"] == "RUNNING")
        coordinator = home.json("up")["pids"]["coordinator"]
        os.kill(coordinator, signal.SIGSTOP)
        refused = home.ctl("down", expect=None)
        os.kill(coordinator, signal.SIGCONT)
        assert refused.returncode == 1 and "--keep-rented" in refused.stderr
        assert "leaving 1 rented machine" in home.ctl("down", "--keep-rented").stderr
        assert "still rented" in home.ctl("down").stderr

        assert "VAST_URL changed" in home.ctl("up", env={"VAST_URL": f"{vast.url}/"}).stderr
        until(
            lambda: len([w for w in home.json("workers") if w["message"] != "not connected"]) == 2
        )
        assert home.json("status", 2)[0]["attempt"] == 1 and len(vast.billed) == 1
        vast.faults["destroy"].extend(["error"] * 2)
        said = home.ctl("down").stderr
        assert "releasing 1 rented machine" in said and "could not destroy" in said
        assert not vast.billed and len(vast.rentals) == 1

        vast.usual_fault = {"offers": "error"}.get
        home.ctl("up")
        (job,) = home.json("status", 2)
        assert job["attempts"][0]["outcome"] == "INTERRUPTED" and job["checkpoint"]


def test_up_remembers_where_it_has_seen_a_provider_program(home, archive):
    examples = Path(__file__).parents[2] / "examples"
    home.ctl("up", "--port", free_port(), "--workers", 0)
    add = ["pool", "add", "spot", "--provider", "local", "--max-nodes", 1, "--max-price", 1]
    add += ["--option", f"folder={home.folder}/machines"]
    assert "does not run" in home.ctl(*add, expect=1).stderr
    home.ctl("up", env={"PATH": f"{examples}:{os.environ['PATH']}"})
    home.ctl(*add, "--budget", 5)
    home.ctl("down")
    home.ctl("up")
    assert home.ctl("pool", "offers", "spot", "-q").stdout == "small\n"
    home.ctl(*add)
    assert home.json("pool", "list")[0]["budget"] == 5
