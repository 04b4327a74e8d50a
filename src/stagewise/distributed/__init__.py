"""Distributed execution: the all-reduce protocol, its Dask implementation, and Dask collections."""
