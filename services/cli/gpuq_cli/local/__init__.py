"""The embedded cluster: etcd, MinIO, a coordinator and workers, under one supervisor."""
