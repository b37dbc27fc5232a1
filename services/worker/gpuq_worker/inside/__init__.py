"""Lets a job's user in: doors.py answers tunnels, server.py speaks SSH, and kept.py keeps failed folders."""
