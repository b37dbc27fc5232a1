"""The calls that a user makes to a cluster."""
