"""What a job saves, and how it reaches the store.

saved_paths.py says which files are kept, with model_search.py for those that no --save names.
capture/ copies them between two saves, and checkpointer.py drives that and uploads. saves.py picks
the save that a job resumes from, and resumption.py finds out whether the job has read it.
"""
