"""The keeper: a small process beside each worker that owns its job's process tree.

It is a child subreaper, so every descendant stays its own through setsid and double forks. It
works on when the agent is frozen, and kills the tree when the agent dies. It speaks JSON lines on
its standard input, which is a socket.
"""
