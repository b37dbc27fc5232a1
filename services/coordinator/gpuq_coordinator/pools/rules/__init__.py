"""The pools' decisions. Like the core's rules, they have no I/O, clock or randomness.

They ask the core which jobs are unserved (scheduler/demand.py), and have it drain and remove nodes
(lifecycle/nodes.py).
"""
