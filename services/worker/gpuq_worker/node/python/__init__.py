"""The node's own Python, and the thin environment that each job gets on top of a Python."""
