"""Chooses what runs a model, and launches tensor-parallel ranks."""
