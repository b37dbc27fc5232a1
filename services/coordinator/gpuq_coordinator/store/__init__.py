"""The coordinator's use of the object store: the bucket, and the attempts' logs in it."""
