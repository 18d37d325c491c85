"""Bodies, JSON, server-sent events and disconnects."""
