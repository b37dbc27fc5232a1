"""What a node has made or downloaded, it does not download again."""

import os
import shutil
import subprocess

import pytest

from gpuq_sdk.errors import AlreadyExistsError
from tests.rig import until
from tests.rig.rig import matching

SIZE = 40_000_000
RANDOM = f"head -c {SIZE} /dev/urandom"


@pytest.fixture
def link(rig):
    rig.add_worker("w", link=(link := rig.link()))
    return link


def saving_job(rig, then=""):
    """Its second attempt succeeds only if it finds the model that the first one stored."""
    digest = rig.flag("digest")
    return rig.sh(
        f"""[ $GPUQ_RESUMED = 1 ] && exec sha1sum -c {digest}
        {RANDOM} > model; mv model output/model.pt; sha1sum output/model.pt > {digest}
        {then}
        sleep 600""",
        checkpoint_every=0.5,
    )


@pytest.mark.parametrize("ending", ["killed", "drained", "sibling"])
def test_a_job_that_resumes_on_its_node_downloads_next_to_nothing(make_rig, ending):
    rig = make_rig(worker_ttl=4)
    rig.add_worker("w", link=(link := rig.link()))
    job = saving_job(rig)
    until(lambda: rig.job(job).checkpoint)
    if ending == "drained":
        rig.client.drain("w", now=True)
        rig.client.undrain("w")
    else:
        # Only the job's own folder has the pieces then.
        until(lambda: list(rig.state_dir("w-node").glob("cache/saved-*/seal")))
        shutil.rmtree(*rig.state_dir("w-node").glob("cache/saved-*.*"))
        rig.kill("w")
        rig.start("w") if ending == "killed" else rig.add_worker("x", node="w-node", link=link)
    assert rig.wait(job).state == "COMPLETED"
    assert link.received < SIZE / 20


def test_a_job_that_dies_while_it_overwrites_its_save_resumes_from_the_staged_copy(rig, link):
    spoil = f"exec 3> output/model.pt; echo half >&3; echo spoiled > {rig.flag('spoiled')}"
    job = saving_job(rig, then=f"{rig.gate()}; {spoil}")
    until(lambda: list(rig.state_dir("w-node").glob("cache/saved-*/seal")))
    rig.flag("go").touch()
    rig.read_flag("spoiled")
    rig.keeper("w").kill()
    assert rig.wait(job).state == "COMPLETED"
    assert link.received < SIZE / 20


def test_a_result_is_handed_to_the_next_job_without_a_download_or_a_second_copy(rig, link):
    maker = rig.sh(f"{RANDOM} > output/data; cd output; sha1sum data > digest")
    taker = rig.sh("cd input/made; sha1sum -c digest", inputs={"made": f"job:{maker}"})
    assert rig.wait(taker).state == "COMPLETED"
    assert link.received < SIZE / 20
    assert len(matching(rig.state_dir("w-node"), "cache/*/data/**/data")) == 1


def test_jobs_that_resume_from_one_checkpoint_download_it_once(rig):
    rig.add_worker("maker")
    source = saving_job(rig)
    until(lambda: rig.job(source).checkpoint)
    rig.add_worker("w", link=(link := rig.link()))
    check = f"sha1sum -c {rig.flag('digest')} && echo overwritten > output/model.pt"
    for _ in range(3):
        assert rig.wait(rig.sh(check, resume_from=source, worker="w")).state == "COMPLETED"
    assert SIZE < link.received < 1.1 * SIZE


def test_of_a_dataset_that_has_changed_only_the_change_is_downloaded(rig, link):
    (data := rig.folder / "data").mkdir()
    for number in range(400):
        (data / str(number)).write_bytes(os.urandom(SIZE // 400))

    def run():
        before = link.received
        job = rig.sh(f"diff -r input/data/ {data}", inputs={"data": data})
        assert rig.wait(job).state == "COMPLETED"
        return link.received - before

    assert run() > SIZE
    (data / "7").write_text("changed")
    (data / "8").rename(data / "renamed")
    assert run() < SIZE / 20


def test_a_cache_size_that_is_too_small_keeps_nothing_and_stops_no_job(rig):
    rig.add_worker("w", "--cache-size", "10M")
    job = saving_job(rig)
    until(lambda: rig.job(job).checkpoint)
    rig.keeper("w").kill()
    assert rig.wait(job).state == "COMPLETED"
    until(lambda: not list(rig.state_dir("w-node").glob("cache/*/data/*")))


@pytest.fixture
def mount(tmp_path):
    """Mounts a file system at the state folder of the node `w-node`."""
    (folder := tmp_path / "nodes/w-node").mkdir(parents=True)

    def mount(*arguments):
        if subprocess.run(["mount", *arguments, folder], capture_output=True).returncode:
            pytest.skip("needs the right to mount")
        return folder

    yield mount
    subprocess.run(["umount", "--lazy", folder], capture_output=True)


def test_the_cache_gives_way_to_a_job_that_fills_the_disk(mount, rig):
    disk = mount("-t", "tmpfs", "-o", "size=100m", "tmpfs")
    rig.add_worker("w")
    rig.wait(rig.sh(f"{RANDOM} > output/data"))
    assert list(disk.glob("cache/saved-*/data/output/data"))
    evicted = f'until [ -z "$(ls {disk}/trash; ls {disk}/cache | grep saved)" ]; do sleep 0.1; done'
    job = rig.sh(f"set -e; head -c 56M /dev/zero > a; {evicted}; head -c 20M /dev/zero > b")
    assert rig.wait(job).state == "COMPLETED" and rig.job(job).attempt == 1


def test_a_job_that_asks_for_the_disk_gets_the_space_of_cached_results(mount, rig):
    mount("-t", "tmpfs", "-o", "size=100m", "tmpfs")
    rig.add_worker("w")
    rig.wait(rig.sh(f"{RANDOM} > output/data"))
    job = rig.sh("fallocate -l 80M scratch", disk="80M")
    assert rig.wait(job).state == "COMPLETED" and rig.job(job).attempt == 1


def test_with_reflinks_two_versions_of_a_dataset_share_their_blocks(mount, rig):
    if not shutil.which("mkfs.xfs"):
        pytest.skip("needs mkfs.xfs")
    with (image := rig.folder / "disk").open("wb") as file:
        file.truncate(10 * SIZE)
    subprocess.run(["mkfs.xfs", "-q", "-m", "reflink=1", image], check=True)
    disk = mount("-o", "loop", image)
    rig.add_worker("w")
    (data := rig.folder / "data").write_bytes(os.urandom(SIZE))
    used = []
    for _ in range(2):
        with data.open("ab") as file:
            file.write(b"x")
        job = rig.sh(f"cmp input/data {data}", inputs={"data": data})
        assert rig.wait(job).state == "COMPLETED"
        used.append(shutil.disk_usage(disk).used)
    assert len(list(disk.glob("cache/input-*/seal"))) == 2 and used[1] - used[0] < SIZE / 2


def test_fetching_again_brings_what_changed_and_spares_what_the_user_edited(rig):
    rig.add_worker("w")
    append = "printf x >> output/model.pt; echo 2 > output/notes"
    job = saving_job(rig, then=f"echo 1 > output/notes; {rig.gate()}; {append}; exit")
    until(lambda: (saved := rig.job(job).checkpoint) and saved.files == 2)
    client, folder = rig.client_for(rig.through(link := rig.link())), rig.folder / "mine"
    client.fetch(job, folder)
    rig.flag("go").touch()
    rig.wait(job)

    (folder / "notes").write_text("my own\n")
    with pytest.raises(AlreadyExistsError, match="notes exists and differs; add --force"):
        client.fetch(job, folder)
    (folder / "notes").write_text("1\n")
    before = link.received
    client.fetch(job, folder)
    assert link.received - before < SIZE / 4
    assert sorted(os.listdir(folder)) == ["model.pt", "notes", "outside"]
    assert subprocess.run(["diff", "-r", folder, rig.fetch(job)]).returncode == 0

    other = rig.wait(rig.sh("echo another job > output/notes"))
    with pytest.raises(AlreadyExistsError):
        client.fetch(other.id, folder)
