"""etcd and gRPC, through the coordinator's client. Each case takes an Etcd and a prefix for its keys."""

import asyncio

import pytest
from pyetcd import etcdrpc

from gpuq_coordinator.etcd import client as ops
from gpuq_coordinator.etcd.client import CompactedError, Etcd, EtcdError, TooLargeError


async def put(etcd, key, value, lease=0):
    return (await etcd.txn([], [ops.put(key, value, lease)], [])).header.revision


async def case_a_transaction_takes_one_branch_at_one_revision(etcd, prefix):
    a, b = prefix + b"a", prefix + b"b"
    first = await etcd.txn([ops.has_revision(a, 0)], [ops.put(a, b"1"), ops.put(b, b"2")], [])
    pairs = (await etcd.range(prefix, ops.end_of(prefix))).kvs
    assert [(p.value, p.mod_revision) for p in pairs] == [
        (value, first.header.revision) for value in (b"1", b"2")
    ]
    again = await etcd.txn([ops.has_revision(a, 0)], [ops.put(a, b"3")], [ops.get(a)])
    assert not again.succeeded and ops.value_of(again.responses[0]) == b"1"
    assert again.header.revision == first.header.revision
    holds = [ops.has_value(a, b"1"), ops.has_revision(b, first.header.revision)]
    assert (await etcd.txn(holds, [ops.delete(a), ops.get(a)], [])).succeeded
    assert not (await etcd.txn([ops.has_value(a, b"")], [], [])).succeeded


async def case_an_old_revision_can_be_read_in_pages_until_it_is_compacted(etcd, prefix):
    end = ops.end_of(prefix)
    for name in (b"c", b"a", b"b"):
        revision = await put(etcd, prefix + name, name)
    emptied = await etcd.txn([], [ops.delete(prefix, end)], [])
    page = await etcd.range(prefix, end, limit=2, revision=revision, keys_only=True)
    assert [(p.key[-1:], p.value) for p in page.kvs] == [(b"a", b""), (b"b", b"")] and page.more
    assert not [pair async for pair in etcd.scan(prefix, end)]
    await etcd.call("kv", "Compact", etcdrpc.CompactionRequest(revision=emptied.header.revision))
    with pytest.raises(CompactedError):
        await etcd.range(prefix, end, revision=revision)


async def case_a_transaction_past_a_limit_is_refused_whole(etcd, prefix):
    many = [ops.put(prefix + b"%d" % number, b"") for number in range(129)]
    for writes in (many, [ops.put(prefix, bytes(1_600_000))]):
        with pytest.raises(TooLargeError):
            await etcd.txn([], writes, [])
    with pytest.raises(EtcdError, match="duplicate key"):
        await etcd.txn([], many[:1] * 2, [])
    with pytest.raises(EtcdError, match="lease not found"):
        await etcd.txn([], [many[0], ops.put(prefix, b"", lease=987654321)], [])
    assert not (await etcd.range(prefix, ops.end_of(prefix))).kvs
    assert (await etcd.txn([], many[:128], [])).succeeded


async def case_a_key_lives_as_long_as_its_lease_is_renewed(etcd, prefix):
    kept, left = await etcd.grant(5), await etcd.grant(2)
    await put(etcd, prefix + b"kept", b"", kept)
    await put(etcd, prefix + b"left", b"", left)
    deletions = etcd.deletions(prefix)
    deleted = asyncio.ensure_future(anext(deletions))
    while not (await asyncio.wait([deleted], timeout=0.3))[0]:
        assert await etcd.renew(kept)
    await deletions.aclose()
    assert deleted.result() == prefix + b"left" and not await etcd.renew(left)
    assert [p.key for p in (await etcd.range(prefix, ops.end_of(prefix))).kvs] == [prefix + b"kept"]


async def case_a_call_to_a_closed_port_is_refused(etcd, prefix):
    absent = Etcd(["127.0.0.1:1"], None)
    with pytest.raises(EtcdError, match="Connection refused"):
        await absent.status(absent.members[0])
    await absent.close()
