from gpuq_cli.main import main

main()
