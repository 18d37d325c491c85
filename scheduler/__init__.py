"""Continuous batching over a paged KV cache. Standard library only; knows no model."""
