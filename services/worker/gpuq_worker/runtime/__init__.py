"""Runs an attempt's commands: the installer, --setup, and the job itself.

process.py turns a command into an order for the keeper, runner.py steers it while it runs, and
keeper_client.py carries the messages.
"""
