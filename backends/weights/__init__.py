"""Finds a model's files, and reads their tensors."""
