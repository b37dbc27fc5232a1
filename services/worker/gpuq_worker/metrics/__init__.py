"""Reads a job's metrics from its log and from its TensorBoard files."""
