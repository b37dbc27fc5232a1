"""The coordinator's checks of its own links, for `gpuqctl doctor`."""

import asyncio
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from gpuq_coordinator.api.gate import Call
from gpuq_coordinator.etcd.client import EtcdError
from gpuq_coordinator.etcd.quota import REMEDY as QUOTA_REMEDY
from gpuq_coordinator.pools.rules import views as pools
from gpuq_coordinator.rules.views import cluster
from gpuq_coordinator.store.bucket import PROBE
from gpuq_host import clock
from gpuq_sdk.contract.machines import etcd_releases
from gpuq_sdk.contract.units import format_size
from gpuq_sdk.errors import LimitError, UnavailableError
from gpuq_sdk.v1 import fleet_service_pb2 as api

CERTIFICATE_WARNING_DAYS = 21


async def diagnose(call: Call, request: api.DiagnoseRequest) -> api.DiagnoseResponse:
    state = call.engine.state
    members = sorted(call.term.database.etcd.members, key=lambda member: member.address)
    findings = await asyncio.gather(
        *(_check_member(call, each) for each in members), _check_store(call)
    )
    findings += [*_check_deleting(call), *cluster.saving_findings(state, call.caller)]
    findings += cluster.secret_findings(state)
    findings += pools.findings(state, clock.now())
    return api.DiagnoseResponse(findings=[*findings, _check_quota(call), _check_certificate(call)])


def _check_deleting(call: Call) -> Iterator[api.Finding]:
    if trouble := call.term.collector.deleter.trouble:
        remedy = "let the coordinator's keys delete objects and their versions"
        yield api.Finding(subject="freeing space in the store", detail=trouble, remedy=remedy)
    if call.engine.state.is_restored:
        detail = "its data from before the restore is kept until you run `gpuqctl adopt-store`"
        yield api.Finding(subject="this restored cluster", detail=detail)


async def _check_member(call: Call, member: Any) -> api.Finding:
    finding = api.Finding(subject=f"etcd at {member.address}")
    try:
        # Wait for a connection, since a member that has just returned may not be redialled yet.
        status = await call.term.database.etcd.status(member, wait_for_ready=True)
        finding.detail = f"version {status.version}"
        if etcd_releases.has_unsafe_defragmentation(member.release):
            # This is no fault of the cluster's, since gpuq guards against both.
            finding.detail += (
                ", which has known faults in its writes and its defragmentation; gpuq works around "
                f"them, at some cost in speed. To be rid of them, {etcd_releases.REMEDY}"
            )
    except EtcdError:
        finding.detail = "does not answer the coordinator"
        finding.remedy = (
            "start that member, or open its port: with most members gone, the queue stops"
        )
    return finding


async def _check_store(call: Call) -> api.Finding:
    finding = api.Finding(subject="the store, from the coordinator")
    try:
        await call.term.store.run(call.term.store.put, PROBE, b"gpuq")
        finding.detail = "takes writes"
    except UnavailableError as error:
        finding.detail = str(error)
        finding.remedy = "start it, and check its free space and the coordinator's keys"
    return finding


def _check_quota(call: Call) -> api.Finding:
    quota = call.term.quota
    finding = api.Finding(
        subject="etcd's quota", detail=f"{format_size(quota.size)} of {format_size(quota.limit)}"
    )
    try:
        quota.check_room()
    except LimitError:
        finding.remedy = QUOTA_REMEDY
    return finding


def _check_certificate(call: Call) -> api.Finding:
    from cryptography import x509

    certificate = x509.load_pem_x509_certificate(call.term.config.certificate.read_bytes())
    days = (certificate.not_valid_after_utc - datetime.now(UTC)).days
    finding = api.Finding(subject="the certificate", detail=f"valid for {days} more days")
    if days < CERTIFICATE_WARNING_DAYS:
        finding.remedy = "renew it; the coordinator reads the new files by itself"
    return finding
