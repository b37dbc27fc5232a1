"""What gpuq's programs share and its users do not need: flags, logging, exit codes, supervision."""
