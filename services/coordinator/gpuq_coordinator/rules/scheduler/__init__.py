"""Chooses which job runs on which worker, which job gives way, and which is fetched ahead."""
