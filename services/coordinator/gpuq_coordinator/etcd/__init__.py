"""The coordinator's use of etcd: the client, the keys, the election, and reading and writing records."""
