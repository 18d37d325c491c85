"""Streams that survive a disconnect or a restart."""
