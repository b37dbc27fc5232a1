"""The engine's order: decide, commit, and only then reply and dispatch."""

import asyncio

import pytest

from gpuq_coordinator.etcd.election import Deposed
from gpuq_coordinator.leader.engine import Engine
from gpuq_coordinator.rules.model.records import Settings, Table
from gpuq_coordinator.rules.model.state import State
from gpuq_sdk.errors import UnavailableError
from gpuq_sdk.v1.records_pb2 import ClusterRecord, JobRecord


class HeldDatabase:
    """Each commit waits until the test gives its outcome."""

    def __init__(self):
        self.commits = asyncio.Queue()

    async def commit(self, state, changes):
        outcome = asyncio.get_running_loop().create_future()
        self.commits.put_nowait(outcome)
        await outcome

    async def recall(self, state, keys):
        for key in keys:
            state.remember(key, JobRecord(id=key[1], name="from etcd"))

    def evict(self, state):
        state.evict()


def count_up(state, now):
    state.cluster.last_job_id += 1
    state.touch(Table.CLUSTER)
    return state.cluster.last_job_id


def run(scenario):
    async def main():
        database = HeldDatabase()
        engine = Engine(State(Settings(), ClusterRecord(last_job_id=7)), database)
        loop = asyncio.create_task(engine.run())
        async with asyncio.timeout(30):
            await scenario(engine, database)
        loop.cancel()
        await asyncio.gather(loop, return_exceptions=True)

    asyncio.run(main())


def test_no_caller_reader_or_listener_hears_of_a_change_before_it_is_committed():
    async def scenario(engine, database):
        heard = []
        engine.listeners.append(heard.append)
        writer = asyncio.create_task(engine.apply(count_up))
        reader = asyncio.create_task(engine.apply(lambda state, now: state.cluster.last_job_id))
        commit = await database.commits.get()
        assert not (writer.done() or reader.done() or heard)
        commit.set_result(None)
        assert (await writer, await reader, len(heard)) == (8, 8, 1)

    run(scenario)


def test_a_change_whose_commit_is_refused_is_never_acknowledged():
    async def scenario(engine, database):
        writer = asyncio.create_task(engine.apply(count_up))
        (await database.commits.get()).set_exception(Deposed())
        for call in (writer, engine.apply(count_up)):
            with pytest.raises(UnavailableError):
                await call

    run(scenario)


def test_a_rule_is_run_again_with_the_record_that_it_lacked():
    async def scenario(engine, database):
        assert await engine.apply(lambda state, now: state.job(7).name) == "from etcd"

    run(scenario)


def test_a_bug_in_a_view_fails_only_its_call_and_one_in_an_event_ends_the_term():
    def bug(state, now):
        raise KeyError

    async def scenario(engine, database):
        with pytest.raises(KeyError):
            await engine.ask(bug)
        assert await engine.ask(lambda state, now: state.cluster.last_job_id) == 7
        with pytest.raises(KeyError):
            await engine.apply(bug)
        with pytest.raises(UnavailableError):
            await engine.apply(count_up)

    run(scenario)
