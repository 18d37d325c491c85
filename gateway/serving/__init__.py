"""Keys, the served models, the choice of a backend, and metrics."""
