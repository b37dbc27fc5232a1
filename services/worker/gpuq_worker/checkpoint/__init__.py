"""What a job writes, and how it reaches the store.

written.py lists all that the job has written, less what selection.py leaves out. capture/ copies
that between two saves, and checkpointer.py drives the copies and the uploads. Names only give advice:
saves.py picks the save to resume from, and resumption.py finds out whether the job has read it.
"""
