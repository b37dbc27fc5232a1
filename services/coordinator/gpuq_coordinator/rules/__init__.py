"""Every decision that the coordinator makes, with no I/O, clock or randomness.

A rule is a function `(state, now, ...)` that changes the one State and marks what it changed. The
engine commits those changes to etcd, and only then replies and dispatches. A rule that refuses, or
that needs records from etcd, raises before it changes anything.

A job's way through: submit.py, jobs.py (waiting), schedule.py, attempts.py, uploads.py, and
attempts.py again when the worker reports its ending.
"""
