"""Losses and metrics, each in one registry."""
