"""`python -m gpuq_coordinator`, which is the same as `gpuq-coordinator`."""

from gpuq_coordinator.main import main

main()
