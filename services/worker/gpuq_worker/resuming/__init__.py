"""What a worker learns from the hook in a job's Python, which is the package gpuq_hook."""
