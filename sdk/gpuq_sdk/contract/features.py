"""The names that a worker and its coordinator exchange in their greeting."""

METRICS = "metrics"
OF_WORKERS = (
    *("environments", "exec", "images", "keep-all", "keep-failed", "metrics", "nodes"),
    *("saved-paths", "setup", "silence-limit", "stop-signal"),
)
