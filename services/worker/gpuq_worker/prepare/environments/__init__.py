"""What `python` and `pip` mean to a job.

Every job runs in a thin virtual environment of its own, the layer, which sees the packages of a
base but installs only into itself. For a job with --requirements the base is built once and shared
through the node's cache (project.py). For any other it is the node's Python (node_python.py).
"""
