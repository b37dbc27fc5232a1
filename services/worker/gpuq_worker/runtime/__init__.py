"""How a command runs: as plain processes, or in a container. Only prepare/ chooses between them."""
