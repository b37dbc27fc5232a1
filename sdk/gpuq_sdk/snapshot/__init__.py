"""Snapshots: trees of files in the store, as a manifest over chunks named by their hashes.

One engine carries checkpoints, results, workdirs and inputs. The manual's page on stored
formats describes it.
"""
