"""Builds the environment of a job that has --requirements.

Every job runs in a thin virtual environment of its own, the *layer*, which sees the packages of a
*base* but installs only into itself. Here the base is built once, and shared through the node's
cache. For a job without --requirements the base is the node's Python; see node/python/.
"""
