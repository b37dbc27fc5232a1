"""One attempt on this worker, from its assignment until the coordinator has recorded its ending.

states.py decides, driver.py acts, and journal.py keeps the ending on disk across a restart.
"""
