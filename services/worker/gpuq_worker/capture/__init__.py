"""Takes a whole copy of output/ while the job goes on writing to it.

kinds.py sorts the files, writers.py finds those that are being written, watch.py and
rhythm.py wait for a quiet moment, and staging.py copies. docs/checkpoints.md gives the rule.
"""
