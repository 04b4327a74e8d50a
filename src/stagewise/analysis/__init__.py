"""Diagnostics of a fitted model: per-round metrics, bounds, margins, SHAP values, plots and the report."""
