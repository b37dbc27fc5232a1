"""Every error that gpuq raises. Each message names the cause and, if there is one, the remedy."""


class GpuqError(Exception):
    """The root of gpuq's errors."""

    code = "INTERNAL"
    """The gRPC status code that carries it."""


class InvalidArgumentError(GpuqError):
    """The request is malformed or contradicts itself."""

    code = "INVALID_ARGUMENT"


class NotFoundError(GpuqError):
    """There is no such job, worker, token or output."""

    code = "NOT_FOUND"


class AlreadyExistsError(GpuqError):
    """The name, request id or local file is taken by something else."""

    code = "ALREADY_EXISTS"


class StateError(GpuqError):
    """The request is well formed, but not allowed in the present state."""

    code = "FAILED_PRECONDITION"


class LimitError(GpuqError):
    """A limit would be passed."""

    code = "RESOURCE_EXHAUSTED"


class AuthenticationError(GpuqError):
    """The token is missing, unknown, expired or revoked."""

    code = "UNAUTHENTICATED"


class CertificateError(AuthenticationError):
    """The coordinator's certificate is not this cluster's, or has expired."""


class PermissionDeniedError(GpuqError):
    """The token's role or user may not do this."""

    code = "PERMISSION_DENIED"


class FencedError(GpuqError):
    """The attempt or upload behind this call has been closed."""

    code = "ABORTED"


class DamagedError(GpuqError):
    """Stored data is missing or does not match its hash."""

    code = "DATA_LOSS"


class UnavailableError(GpuqError):
    """The coordinator or the store cannot be reached. Trying again is safe."""

    code = "UNAVAILABLE"


class StoreFullError(UnavailableError):
    """The store has no room for an upload."""


class WaitTimeoutError(GpuqError):
    """The time given for waiting ran out."""

    code = "DEADLINE_EXCEEDED"


def error_for(code: str, message: str) -> GpuqError:
    """The error that a gRPC status stands for."""
    kinds = {kind.code: kind for kind in GpuqError.__subclasses__() if kind.__module__ == __name__}
    return kinds.get(code, GpuqError)(message)
