"""Seeded fuzzers for the two readers of outside files. They run by hand, not in CI."""
