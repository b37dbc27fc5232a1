"""`python -m gpuq_cli`, which is the same as `gpuqctl`."""

from gpuq_cli.main import main

main()
