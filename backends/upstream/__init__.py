"""Forwards to another OpenAI-compatible server."""
