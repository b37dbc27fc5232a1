"""Takes a whole copy of a job's saved files while the job goes on writing to them.

writers.py finds the files that are being written. watch.py and rhythm.py wait for a quiet moment,
wholeness.py checks formats and sets, bulk.py sets downloads aside, and staging.py copies.
"""
