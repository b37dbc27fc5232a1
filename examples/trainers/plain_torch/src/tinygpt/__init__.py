"""A language model of a few thousand parameters."""
