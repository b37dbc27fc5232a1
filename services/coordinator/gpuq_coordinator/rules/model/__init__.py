"""The records in memory, and the state that holds them."""
