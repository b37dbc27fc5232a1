"""The handlers for receivers of notifications."""

import asyncio

from gpuq_coordinator.api.gate import USERS, Call, Routes
from gpuq_coordinator.leader import courier
from gpuq_coordinator.rules.events import receivers
from gpuq_coordinator.rules.views import secrets
from gpuq_sdk.contract.events import parse_events
from gpuq_sdk.contract.sources import MAX_URL
from gpuq_sdk.errors import InvalidArgumentError, NotFoundError
from gpuq_sdk.v1 import job_service_pb2 as api

TEST = courier.Message("A test from gpuq", "This receiver works.", is_good=True)


async def add_receiver(call: Call, request: api.AddReceiverRequest) -> api.AddReceiverResponse:
    url = request.url.strip()
    wanted = parse_events(request.events)
    if not (0 < len(url) <= MAX_URL and url.isprintable()):
        raise InvalidArgumentError(
            f"give one URL of at most {MAX_URL} characters, like ntfy://TOPIC"
        )
    call.term.quota.check_room(request.ByteSize())
    reach = secrets.reach_of(call.engine.state, call.caller.name)
    async with call.term.notifier.turns[call.caller.name]:
        outcome = await courier.send(url, reach, [])
    if outcome.trouble:
        raise InvalidArgumentError(outcome.trouble)
    receiver = api.Receiver(shown=outcome.shown, events=wanted)
    return api.AddReceiverResponse(
        receiver=await call.engine.apply(receivers.on_add, call.caller.name, url, receiver)
    )


async def list_receivers(
    call: Call, request: api.ListReceiversRequest
) -> api.ListReceiversResponse:
    found = await call.engine.ask(receivers.mailboxes_of, call.caller.name)
    for each in found:
        each.receiver.trouble = call.term.notifier.troubles.get(each.key, "")
    return api.ListReceiversResponse(receivers=[each.receiver for each in found])


async def remove_receiver(
    call: Call, request: api.RemoveReceiverRequest
) -> api.RemoveReceiverResponse:
    if not (named := request.receiver.strip()):
        raise InvalidArgumentError("say which receiver; `gpuqctl notify list` has their ids")
    await call.engine.apply(receivers.on_remove, call.caller.name, named)
    return api.RemoveReceiverResponse()


async def test_receivers(
    call: Call, request: api.TestReceiversRequest
) -> api.TestReceiversResponse:
    found = await call.engine.ask(
        receivers.mailboxes_of, call.caller.name, request.receiver.strip()
    )
    if not found:
        raise NotFoundError("you have no receiver; add one with `gpuqctl notify add URL`")
    async with call.term.notifier.turns[call.caller.name]:
        outcomes = await asyncio.gather(
            *(courier.send(each.url, each.reach, [TEST]) for each in found)
        )
    for each, outcome in zip(found, outcomes, strict=True):
        each.receiver.trouble = outcome.trouble
    return api.TestReceiversResponse(receivers=[each.receiver for each in found])


ROUTES: Routes = {
    "AddReceiver": (USERS, add_receiver),
    "ListReceivers": (USERS, list_receivers),
    "RemoveReceiver": (USERS, remove_receiver),
    "TestReceivers": (USERS, test_receivers),
}
