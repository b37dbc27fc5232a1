"""The state in etcd: its layout, the leader key, the leases and the commit loop."""
