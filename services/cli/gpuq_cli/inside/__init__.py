"""The user's end of a tunnel into a job. These modules import asyncssh, which is slow to load."""
