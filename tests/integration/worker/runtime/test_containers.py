"""Jobs with --image, in real podman and docker."""

import os
import signal
import tarfile
from contextlib import ExitStack, closing, suppress

import psutil
import pytest

from gpuq_sdk.errors import InvalidArgumentError
from tests.rig import until
from tests.rig.containers import IMAGE, Engine, Registry, build_image, stand_in_devices
from tests.rig.gpus import A10
from tests.rig.projects import Index, conda_package, make_files, src_project
from tests.rig.rig import command_of

both = pytest.mark.parametrize("engine", ["podman", "docker"], indirect=True)


@pytest.fixture(scope="session")
def root_files(tmp_path_factory):
    return build_image(tmp_path_factory.mktemp("image") / "root.tar")


@pytest.fixture(scope="session")
def engines(tmp_path_factory, root_files):
    made = {}
    with ExitStack() as stack:

        def get(name):
            if name not in made:
                made[name] = Engine(tmp_path_factory.mktemp(name), name)
                stack.enter_context(closing(made[name])).load(root_files)
            return made[name]

        yield get


@pytest.fixture
def engine(request, engines):
    found = engines(getattr(request, "param", "podman"))
    yield found
    if left := found.containers():
        found.run("rm", "--force", *left)


def sh(rig, script, image=IMAGE, **options):
    return rig.client.submit(["sh", "-c", script], image=image, **options).id


def processes_with(word):
    return [each for each in psutil.process_iter() if word in " ".join(command_of(each))]


@both
def test_a_job_has_in_its_container_what_it_has_outside(engine, rig, tmp_path):
    rig.add_worker("w", env=engine.variables | {"OF_THE_NODE": "yes"})
    assert rig.worker("w").container_runtime == engine.name
    make_files(tmp_path, {"code/a b,c.txt": "code\n", "data/x": "input\n"})
    job = sh(
        rig,
        """cat "a b,c.txt" input/data/x /installed; echo "$FROM_IMAGE,$OF_THE_NODE,$WORDS,$TOKEN"
        python -c 'import shutil; print(shutil.disk_usage("/dev/shm").total > 1e9)'
        python -c 'import sys; print("gpuq_hook.imports" in sys.modules)'
        mkdir runs; echo saved > runs/model; echo "$PWD" > output/folder; touch output/waiting
        until [ -e /tmp/go ]; do sleep 0.05; done; exit 3""",
        workdir=tmp_path / "code",
        inputs={"data": tmp_path / "data"},
        setup="echo setup > /installed",
        env={"WORDS": "it's $two\nlines"},
        secrets={"TOKEN": "s3cr3t-value"},
        save=["runs"],
        keep_failed=0,
    )
    until(lambda: rig.output(job).endswith("True\nTrue\n"))
    (container,) = engine.containers()
    assert "s3cr3t-value" not in engine.run("inspect", container).stdout
    assert not processes_with("s3cr3t-value")
    inside = rig.ctl("exec", job, "--", "sh", "-c", "cat /installed; echo $TOKEN; exit 7", expect=7)
    assert inside.stdout == "setup\ns3cr3t-value\n"
    # A process that a user leaves behind does not hold up the job's end.
    rig.ctl(
        "exec",
        job,
        "--",
        "sh",
        "-c",
        "setsid sleep 600 > /dev/null 2>&1 & touch /tmp/go",
        expect=None,
    )

    assert rig.wait(job).exit_code == 3
    assert rig.output(job) == "code\ninput\nsetup\nyes,,it's $two\nlines,***\nTrue\nTrue\n"
    fetched = rig.fetch(job)
    assert (fetched / "runs/model").read_text() == "saved\n"
    assert (fetched / "folder").read_text() == f"{rig.state_dir('w-node')}/jobs/{job}\n"
    until(lambda: not engine.containers())


@both
def test_a_trainer_under_a_shell_gets_its_stop_signal_and_its_grace(engine, rig):
    trainer = """
import signal, time
def save(*_):
    time.sleep(1); print("saved"); open("output/last", "w").write("done"); exit(0)
signal.signal(signal.SIGUSR1, save); print("ready"); time.sleep(600)"""
    rig.add_worker("w", env=engine.variables)
    job = sh(rig, 'python -c "$TRAINER"; echo never', env={"TRAINER": trainer}, stop_signal="USR1")
    until(lambda: "ready" in rig.output(job))
    rig.client.cancel(job)
    assert rig.wait(job).state == "CANCELLED"
    assert rig.output(job) == "ready\nsaved\n"
    assert (rig.fetch(job) / "last").read_text() == "done"

    deaf = sh(rig, "trap '' TERM; echo ready; sleep 600", grace=0.5)
    until(lambda: "ready" in rig.output(deaf))
    rig.client.cancel(deaf)
    assert rig.wait(deaf).attempts[0].signal == signal.SIGKILL
    until(lambda: not engine.containers())


@both
def test_no_container_outlives_kill_9_of_its_client_its_keeper_or_its_worker(engine, rig):
    rig.add_worker("w", env=engine.variables)
    word = f"600.{os.getpid()}"

    def client():
        return next(p for p in rig.keeper("w").children() if "--attach" in command_of(p))

    def both_worker_and_keeper():
        keeper = rig.keeper("w")
        rig.freeze("w")
        keeper.kill()
        rig.kill("w")
        rig.start("w")

    def worker():
        rig.kill("w")
        until(lambda: not processes_with(word))
        rig.start("w")

    faults = [
        lambda: client().kill(),
        lambda: rig.keeper("w").kill(),
        worker,
        both_worker_and_keeper,
    ]
    job = sh(rig, "echo started; setsid sleep $SECONDS_ & sleep $SECONDS_", env={"SECONDS_": word})
    for attempt, fault in enumerate(faults, 1):
        until(lambda n=attempt: rig.job(job).attempt == n and len(processes_with(word)) == 2)
        before, (container,) = processes_with(word), engine.containers()
        fault()
        until(lambda old=before: not any(map(is_running, old)))
        until(lambda old=container: old not in engine.containers())
    assert until(lambda: rig.outcomes(job)[4:] and rig.outcomes(job)[:4]) == ["LOST"] * 4
    rig.client.cancel(job)
    rig.wait(job)
    until(lambda: not engine.containers())


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def test_a_job_sees_only_its_own_gpu_and_resumes_after_a_lost_node(engine, make_rig):
    rig = make_rig(worker_ttl=3)
    with stand_in_devices(2):
        rig.add_node("a", A10, A10, env=engine.variables)
        job = sh(
            rig,
            """echo $(ls /dev/gpu*) $CUDA_VISIBLE_DEVICES $NVIDIA_VISIBLE_DEVICES
            [ $GPUQ_RESUMED = 1 ] && exec cat output/step; echo 41 > output/step; sleep 600""",
            worker="a-gpu1",
            checkpoint_every=0.2,
        )
        until(lambda: rig.job(job).checkpoint and rig.output(job))
        rig.add_node("b", A10, env=engine.variables)
        rig.client.update(job, worker="")
        rig.client.drain("a")
        lost = psutil.Process(rig.worker("a-gpu1").pid)
        lost.suspend()
        assert rig.wait(job).worker == "b-gpu0"
        assert rig.output(job) == "/dev/gpu1 0 void\n/dev/gpu0 0 void\n41\n"
        lost.resume()
        until(lambda: not engine.containers())


def test_requirements_are_added_to_the_images_python_and_keep_their_versions(engine, rig, tmp_path):
    with closing(Index(tmp_path / "index")) as index:
        index.publish("kit", "1")
        rig.add_worker("w", env=engine.variables | index.env)
        project = src_project(tmp_path / "lab")
        job = sh(
            rig,
            "python -c 'import lab; lab.main()'; exit 1",
            workdir=project,
            requirements=project / "pyproject.toml",
        )
        rig.wait(job)
        index.publish("kit", "2")
        rig.client.retry(job)
        rig.wait(job)
        assert rig.output(job).count("first 1\n") == 2


def test_a_list_a_lock_file_and_a_conda_file_work_in_an_image(engine, rig, tmp_path):
    conda_package(tmp_path / "channel", "tool", "1", {"bin/tool": "#!/bin/sh\necho conda\n"})
    with closing(Index(tmp_path / "index")) as index:
        for name in ("kit", "plotter", "linter"):
            index.publish(name)
        project = src_project(tmp_path / "lab")
        index.lock(project)
        conda = f"channels: [{(tmp_path / 'channel').as_uri()}, nodefaults]\ndependencies: [tool]\n"
        make_files(project, {"requirements.txt": "kit\n", "environment.yml": conda})
        rig.add_worker("w", env=engine.variables | index.env)
        cases = {
            "requirements.txt": ("python -c 'import kit; print(kit.VERSION)'", "1 yes"),
            "uv.lock": ("python -c 'import lab; lab.main()'", "first 1 yes"),
            "environment.yml": ("tool", "conda yes"),
        }
        for file, (line, printed) in cases.items():
            job = sh(
                rig, f"echo $({line}) $FROM_IMAGE", workdir=project, requirements=project / file
            )
            rig.wait(job)
            assert rig.output(job).splitlines()[-1] == printed


def test_a_failed_jobs_folder_opens_in_its_image(engine, rig):
    rig.add_worker("w", env=engine.variables)
    job = sh(rig, "echo evidence > core; exit 1")
    rig.wait(job)
    until(lambda: not engine.containers())
    assert (
        rig.ctl("exec", job, "--", "sh", "-c", "cat core; echo $FROM_IMAGE").stdout
        == "evidence\nyes\n"
    )
    until(lambda: not engine.containers())


def test_a_pull_shows_in_the_log_waits_for_its_registry_and_is_warmed_ahead(rig, tmp_path):
    small = build_image(tmp_path / "small.tar", with_python=False)
    with ExitStack() as stack:
        registry = stack.enter_context(closing(Registry(tmp_path / "registry")))
        engine = stack.enter_context(closing(Engine(tmp_path / "engine", "podman", registry.port)))
        first, second = (f"{registry.address}/team/{name}" for name in ("first", "second"))
        registry.resume()
        for name in (first, second):
            engine.load(small, name)
            engine.run("push", name)
            engine.run("rmi", name)
        registry.terminate("registry")
        rig.add_worker("w", env=engine.variables)

        job = sh(rig, "until [ -e /go ]; do sleep 0.05; done", image=first)
        until(lambda: "the image's registry cannot be reached" in rig.output(job))
        assert rig.job(job).reason == "PREPARING"
        assert "is being prepared" in rig.ctl("exec", job, "--", "true", expect=125).stderr
        registry.resume()
        until(lambda: rig.job(job).reason is None)
        assert f"[gpuq] pulling {first}:latest with podman" in rig.output(job)

        following = sh(rig, "echo ran", image=second)
        until(lambda: f"prepared job {following} ahead" in rig.log("w"))
        rig.ctl("exec", job, "--", "touch", "/go", expect=None)
        assert rig.wait(following).state == "COMPLETED"
        assert rig.output(following) == "ran\n"

        missing = rig.wait(sh(rig, "true", image=f"{registry.address}/team/none"))
        assert missing.reason == "START_FAILED" and "check its name and tag" in missing.message
        until(lambda: not engine.containers())


def test_a_submit_keeps_its_image_when_the_tag_moves(rig, tmp_path):
    small = build_image(tmp_path / "small.tar", with_python=False)
    with ExitStack() as stack:
        registry = stack.enter_context(closing(Registry(tmp_path / "registry")))
        engine = stack.enter_context(closing(Engine(tmp_path / "engine", "podman", registry.port)))
        registry.resume()
        rig.add_worker("w", env=engine.variables)
        pushed = f"{registry.address}/team/trainer"

        def build(name, version):
            engine.run("rmi", "--all", "--force")
            engine.run("import", f"--change=ENV VERSION={version}", small, name)
            if name == pushed:
                engine.run("push", name)
                engine.run("rmi", name)

        def ended(job):
            until(lambda: rig.wait(job) and not engine.containers())
            return rig.job(job)

        again = {}
        for name in (pushed, IMAGE):
            build(name, 1)
            first = ended(sh(rig, "echo $VERSION", image=name))
            build(name, 2)
            again[name] = ended(rig.client.rerun(first.id)[0].id)
        assert rig.output(again[pushed].id).endswith("\n1\n")
        assert again[IMAGE].state == "FAILED" and "with --image" in again[IMAGE].message
        anew = ended(rig.client.rerun(again[IMAGE].id, image=IMAGE)[0].id)
        assert rig.output(anew.id) == "2\n"


def test_an_engine_that_has_died_is_the_nodes_fault_and_an_image_without_sh_the_jobs(rig, tmp_path):
    with closing(Engine(tmp_path / "engine", "docker")) as engine:
        with tarfile.open(bare := tmp_path / "bare.tar", "w") as archive:
            archive.addfile(tarfile.TarInfo("nothing"))
        engine.load(bare)
        rig.add_worker("w", env=engine.variables)
        assert "the image has no `sh`" in rig.wait(sh(rig, "true")).message
        until(lambda: not engine.containers())
        engine.terminate("dockerd")
        job = sh(rig, "true")
        until(lambda: rig.outcomes(job)[:1] == ["LOST"])
        rig.client.cancel(job)
        engine.start("dockerd")
        until(lambda: engine.run("ps", check=False).returncode == 0)


def test_a_job_waits_for_a_node_that_has_an_engine_or_is_its_image(rig):
    rig.add_worker("plain")
    job = sh(rig, "echo $GPUQ_WORKER", image="python:3.12")
    assert "needs podman or docker for its --image" in rig.job(job).message
    rig.add_worker("other", "--image", "python:3.13")
    assert rig.job(job).reason == "NO_MATCHING_WORKER"
    rig.add_worker("same", "--image", "docker.io/library/python:3.12")
    rig.wait(job)
    assert rig.output(job) == "same\n"


@pytest.mark.parametrize("name", ["--privileged", "-v=/:/host", "a b", "Python", "a;b", "x:", "/a"])
def test_a_name_that_is_no_images_is_refused(cluster, name):
    with pytest.raises(InvalidArgumentError, match="is not the name of an image"):
        sh(cluster, "true", image=name)


@both
def test_what_a_job_writes_elsewhere_in_its_container_is_in_its_result(engine, rig):
    rig.add_worker("w", env=engine.variables)
    script = "mkdir -p /workspace/run /root/.cache; echo m > /workspace/run/m.json; echo > /root/.cache/x"
    job = rig.wait(sh(rig, script, setup="echo setup > /installed"))
    assert rig.files(job.id) == {"outside/workspace/run/m.json": "m\n"}
    assert "/workspace" in job.notes[0]


def test_a_recorded_path_leads_to_the_folder_of_a_job_that_resumes_in_a_container(engine, rig):
    rig.add_worker("w", env=engine.variables)
    first = rig.wait(sh(rig, "pwd > where; echo 1 > last.pt")).id
    second = rig.wait(sh(rig, 'echo 2 >> "$(cat where)/last.pt"', resume_from=first)).id
    assert rig.files(second)["last.pt"] == "1\n2\n"


@both
def test_a_users_container_has_its_own_inputs_and_nothing_else_of_the_nodes(engine, rig, tmp_path):
    shared = make_files(tmp_path / "shared", {"set": "shared\n"})
    env = engine.variables | {"HTTP_PROXY": "http://me:dummy-password@127.0.0.1:1", "SITE": "lab"}
    rig.add_worker("w", "--mount", str(shared), "--pass-env", "SITE", env=env)
    make_files(tmp_path, {"theirs/x": "dummy-theirs\n", "own/x": "own\n"})
    rig.wait(sh(rig, "true", inputs={"data": tmp_path / "theirs"}))
    state, ann = rig.state_dir("w-node"), rig.client.create_token("ann", "user")
    script = f"""cat input/data/x {shared}/set; echo $SITE; exec 2> /dev/null; env | grep dummy
    cat {state}/cache/*/data/x | grep dummy; attempt=$(dirname $GPUQ_SAVE_LOCK)
    touch $attempt/container/record $attempt/ending {shared}/set && echo changed; echo 1 > model; exit 3"""
    options = {"image": IMAGE, "inputs": {"data": tmp_path / "own"}, "setup": "true"}
    job = rig.wait(rig.client_for(ann).submit(["sh", "-c", script], **options).id).id
    assert rig.output(job) == "own\nshared\nlab\n" and rig.files(job) == {"model": "1\n"}
    assert rig.ctl("exec", job, "--", "cat", "model", env={"GPUQ_JOIN": ann}).stdout == "1\n"
