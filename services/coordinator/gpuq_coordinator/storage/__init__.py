"""The object store: signed URLs, logs and the collection of garbage."""
