"""Rents machines while jobs wait. It builds on the core, which knows it only as a `Supplier`."""
