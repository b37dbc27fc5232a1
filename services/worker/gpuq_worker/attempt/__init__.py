"""One attempt on this worker, from its assignment until the coordinator has recorded its ending.

states.py decides, and driver.py acts, by calling each of hooks/ at each stage of the attempt.
"""
