"""Starts a model with each combination of settings, and keeps the evidence."""
