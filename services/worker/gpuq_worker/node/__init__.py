"""What belongs to the machine: its state folder, cache, GPUs, health and Python."""
