from gpuq_coordinator.main import main

main()
