"""Boosting algorithms, one per module, each with its paper's formulas and independent of the weak learner."""
