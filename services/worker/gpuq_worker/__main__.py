"""`python -m gpuq_worker`, which is the same as `gpuq-worker`."""

from gpuq_worker.main import main

main()
