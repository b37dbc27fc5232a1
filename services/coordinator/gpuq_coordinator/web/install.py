"""The routes of the install script. Anyone may read that, and the others need a join string."""

from aiohttp import web

from gpuq_coordinator.api.gate import WORKERS, Call, Gate
from gpuq_coordinator.pools.providers.base import without_secrets
from gpuq_coordinator.pools.rules import events
from gpuq_coordinator.rules.model.tables.tokens import hash_secret
from gpuq_coordinator.web.exchange import Stream
from gpuq_sdk import join as joins


def add_routes(app: web.Application, gate: Gate) -> None:
    async def script(request: web.Request) -> web.Response:
        term = gate.leading_term()  # A standby answers 503, and the line then tries the next one.
        settings = term.config.web
        assert settings is not None
        # The caller may have come through a tunnel or a forwarded port, and must go on that way.
        own = (
            f"https://{request.host}" if settings.tls else settings.url or f"http://{request.host}"
        )
        pin = term.config.required_installer().pin
        return web.Response(text=term.archives.script(f"{own}/join", pin))

    async def archive(request: web.Request) -> web.StreamResponse:
        async def send(call: Call) -> web.StreamResponse:
            stream = Stream(request, "application/gzip")
            path = request.match_info
            async for data in call.term.archives.read(path["machine"], path["kind"] == "base"):
                await stream.send(data)
            return await stream.end()

        return await gate.run(_secret_hash(request), WORKERS, send)

    async def failure(request: web.Request) -> web.StreamResponse:
        async def note(call: Call) -> web.StreamResponse:
            printed = without_secrets((await request.read()).decode(errors="replace"))
            call.outlive_term()  # The machine's token is revoked by this.
            await call.engine.apply(events.on_start_failed, call.token.name, printed)
            return web.json_response({})

        return await gate.run(_secret_hash(request), WORKERS, note)

    app.router.add_get("/join", script)
    app.router.add_get("/join/{machine}/{kind:base|code}", archive)
    app.router.add_post("/join/failure", failure)


def _secret_hash(request: web.Request) -> bytes:
    return hash_secret(
        joins.decode(request.headers.get("Authorization", "").partition(" ")[2]).token
    )
