"""Clients, the served models, admission, the choice of a backend, and metrics."""
