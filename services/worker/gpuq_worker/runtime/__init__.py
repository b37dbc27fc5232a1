"""How an attempt's commands reach the keeper.

process.py or container.py turns a command into an order, and keeper_client.py carries the messages.
"""
