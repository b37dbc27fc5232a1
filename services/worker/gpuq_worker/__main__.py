from gpuq_worker.main import main

main()
