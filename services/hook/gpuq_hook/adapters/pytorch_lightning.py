"""Lightning under its other name."""

from gpuq_hook.adapters.lightning import patch

PATCHES = {"pytorch_lightning": patch}
