"""The chaos run's two jobs, job.sh and group.sh, as simulated programs."""

import time

TABLE_BYTES = 20_000
STEP_SECONDS = 1.5


class Jobs:
    def __init__(self, cluster, history):
        self._cluster, self._history, self._barriers = cluster, history, set()

    def alone(self, job, steps, fatal_step, may_overlap):
        table = (b"the table of job %d\n" % job.id * TABLE_BYTES)[:TABLE_BYTES]
        self._look_around(job, may_overlap)
        step = 0
        if job.env["GPUQ_RESUMED"] == "1":
            saved = self._read_saves(job)
            step = _step_in(saved)
            self._say(job, "resumed", *saved.split(), len(saved))
            if job.read("output/table.pt") != table:
                self._say(job, "altered")
        else:
            self._say(job, "fresh")
        for step in range(step + 1, steps + 1):  # noqa: B020
            with job.save_lock():
                if step == 1:
                    job.write("output/table.pt", table)
                for name in "ab":
                    text = f"{step} {job.id} {job.attempt}".ljust(99 + job.attempt) + "\n"
                    job.write(f"output/{name}.pt", text, seconds=0.02)
                    if step == fatal_step and job.attempt <= 2:
                        self._say(job, "died")
                        job.exit(-9 if job.id % 2 else 1)
            job.print("step", step)
            job.sleep(STEP_SECONDS)
        self._say(job, "finished")

    def in_group(self, job, steps, fatal_step, may_overlap):
        def save(step):
            self._barrier(job, step, "before")
            size = 1000 * step - 1 if job.rank else 99 + step
            job.write(f"output/{'ab'[job.rank]}.pt", f"{step} {job.id}".ljust(size) + "\n")
            self._barrier(job, step, "after")

        self._look_around(job, may_overlap)
        first = 1
        if job.env["GPUQ_RESUMED"] == "1":
            saved = self._read_saves(job)
            first = _step_in(saved) + 1
            self._say(job, "rejoined", *saved.split())
        else:
            self._say(job, "fresh")
        for step in range(first, steps + 1):
            if job.rank:
                save(step)
            else:
                with job.save_lock():
                    save(step)
            job.sleep(STEP_SECONDS)
        self._say(job, "finished")

    def _barrier(self, job, *name):
        self._barriers.add((job.id, job.attempt, *name, job.rank))
        job.wait_until(lambda: (job.id, job.attempt, *name, 1 - job.rank) in self._barriers)

    def _look_around(self, job, may_overlap):
        for other in self._cluster.running():
            if other is not job.process and other.env["GPUQ_WORKER"] == job.env["GPUQ_WORKER"]:
                self._say(job, "overlap", other.pid)
        # Nothing can end a copy whose keeper is dead, until its node has a new one.
        for other in () if may_overlap else self._cluster.running(job.id):
            is_kept = other.parent is not None and other.parent.is_running
            if is_kept and int(other.env["GPUQ_ATTEMPT"]) != job.attempt:
                self._say(job, "doubled", other.pid)

    @staticmethod
    def _read_saves(job):
        return b"".join(job.read(f"output/{name}.pt") or b"" for name in "ab").decode()

    def _say(self, job, *words):
        line = f"{time.time()} {job.id} {job.attempt} {job.env['GPUQ_WORKER']}"
        with (self._history.folder / "jobs").open("a") as file:
            print(line, *words, file=file)


def _step_in(saved):
    """A job that is given a broken save goes on, so that the checker can name it."""
    word = saved.partition(" ")[0]
    return int(word) if word.isdigit() else 0
