"""What a job writes, and how it reaches the store.

written.py lists all that the job has written, less what selection.py leaves out. capturer.py says
when capture/ copies that, and checkpointer.py has uploader.py store the copies. Names only give
advice: saves.py picks the save to resume from, and resumption.py finds out whether the job has read it.
"""
