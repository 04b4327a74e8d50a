"""The plots of an analysis. `methods` imports the other modules, and so Matplotlib, only on first use."""
