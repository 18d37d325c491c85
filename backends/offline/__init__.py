"""Models without a server: the Python API, batches and verification."""
