"""Adds, upgrades and removes nodes, from the machine of an admin."""
