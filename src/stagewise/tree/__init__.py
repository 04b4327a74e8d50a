"""Tree growth: the grower, split search and the backends that hold the rows."""
