"""Takes a whole copy of a job's saved files while the job goes on writing to them.

kinds.py sorts the files, and writers.py finds those that are being written. watch.py and rhythm.py
wait for a quiet moment, wholeness.py checks formats and sets, and staging.py copies. The manual's
page on checkpoints gives the rules.
"""
