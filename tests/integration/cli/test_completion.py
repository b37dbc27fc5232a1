def complete(rig, line, **env):
    words = {"COMP_WORDS": f"gpuqctl {line}", "COMP_CWORD": str(line.count(" ") + 1)}
    printed = rig.ctl(env={"_GPUQCTL_COMPLETE": "bash_complete", **words, **env})
    assert not printed.stderr
    return [line.partition(",")[2] for line in printed.stdout.split()]


def test_the_shell_completes_commands_jobs_workers_and_classes(rig):
    rig.add_worker("box-a", "--class", "lab", node="box")
    rig.client.submit_many(["true"], params={"i": "1..125"}, gpus=1)
    rig.client.cancel("12 120-123")
    assert complete(rig, "d") == ["down", "drain", "doctor", "dashboard"]
    assert complete(rig, "logs 12") == ["12", *map(str, range(120, 126))]
    assert len(complete(rig, "cancel 3 ")) == 120
    assert complete(rig, "retry 1") == ["12", "120", "121", "122", "123"]
    assert complete(rig, "approve ") == []
    assert complete(rig, "submit --after 99") == ["99"]
    assert complete(rig, "drain b") == complete(rig, "submit --worker ") == ["box", "box-a"]
    assert complete(rig, "update --class l") == complete(rig, "class add l") == ["lab"]
    assert complete(rig, "token revoke n") == ["nodes"]
    assert complete(rig, "status --state c") == ["COMPLETED", "CANCELLED"]
    assert complete(rig, "logs ", GPUQ_JOIN="") == []
