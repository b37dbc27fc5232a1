"""How an attempt's commands reach the keeper.

process.py turns a command into an order, and keeper_client.py carries the messages.
"""
