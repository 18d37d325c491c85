"""Request and reply formats."""
