"""Answers questions about the state. Nothing here changes it."""
