"""How both ends name a machine's GPUs, software and place."""
