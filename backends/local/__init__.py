"""Backends that run a model in this process, on the scheduler."""
