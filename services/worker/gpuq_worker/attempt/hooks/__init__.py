"""What an attempt does besides running its commands. To add something, write a Hook and list it here."""

from gpuq_worker.attempt.hooks.base import Hook
from gpuq_worker.attempt.hooks.folder import FolderHook
from gpuq_worker.attempt.hooks.gpu import GpuHook
from gpuq_worker.attempt.hooks.group import GroupHook
from gpuq_worker.attempt.hooks.log import LogHook
from gpuq_worker.attempt.hooks.metrics import MetricsHook
from gpuq_worker.attempt.hooks.resuming import ResumingHook
from gpuq_worker.attempt.hooks.saves import SavesHook
from gpuq_worker.attempt.hooks.usage import UsageHook

HOOKS: list[type[Hook]] = [
    GpuHook,
    ResumingHook,
    GroupHook,
    LogHook,
    SavesHook,
    UsageHook,
    MetricsHook,
    FolderHook,
]
"""At each stage they are called in this order."""
