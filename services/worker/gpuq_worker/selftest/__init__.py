"""`gpuq-worker --check`: tests this machine as a node. It needs no cluster, and neither gRPC nor a store."""
