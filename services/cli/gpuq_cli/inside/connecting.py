"""Starts SSH on a tunnel."""

import asyncssh

from gpuq_sdk.errors import GpuqError, UnavailableError
from gpuq_sdk.transport.tunnels import Tunnel


async def start_ssh(tunnel: Tunnel) -> asyncssh.SSHClientConnection:
    """No key is checked or offered, since the tunnel itself has shown who is at each end."""
    try:
        return await asyncssh.run_client(
            tunnel.socket,
            username="gpuq",
            known_hosts=None,
            client_keys=None,
            agent_path=None,
            gss_host=None,
            config=None,
            x509_trusted_certs=None,
            kex_algs=["curve25519-sha256"],
        )
    except (asyncssh.Error, OSError):
        raise why_closed(tunnel) from None


def why_closed(tunnel: Tunnel) -> GpuqError:
    return tunnel.error or UnavailableError("the connection to the job was closed; see its status")
