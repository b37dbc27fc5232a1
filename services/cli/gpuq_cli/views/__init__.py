"""Shows what the client returns to people."""
