"""The tree backend for CPU threads."""
