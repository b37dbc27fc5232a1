"""Gets a job's folder and environment ready. All of it blocks, and runs in a thread.

steps.py lists the steps, which lead to a Setting. launch.py then works out the command.
"""
