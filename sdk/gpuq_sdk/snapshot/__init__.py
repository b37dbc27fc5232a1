"""Snapshots: trees of files in the store, as a manifest over chunks named by their hashes.

One engine carries checkpoints, results, workdirs and inputs. docs/format.md describes the format.
"""
