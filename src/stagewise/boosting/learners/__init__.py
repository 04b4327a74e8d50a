"""Weak learners: each prepares the training data once, and then fits new targets and weights every round."""
