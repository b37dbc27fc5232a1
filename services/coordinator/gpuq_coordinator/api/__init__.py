"""The gRPC services: thin handlers over the rules, behind one gate."""
