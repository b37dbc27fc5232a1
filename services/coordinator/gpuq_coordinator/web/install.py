"""Serves the install script, which anyone may read, and the archives, which need a join string."""

from aiohttp import web

from gpuq_coordinator.api.gate import WORKERS, Call, Gate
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

        join = joins.decode(request.headers.get("Authorization", "").partition(" ")[2])
        return await gate.run(hash_secret(join.token), WORKERS, send)

    app.router.add_get("/join", script)
    app.router.add_get("/join/{machine}/{kind:base|code}", archive)
