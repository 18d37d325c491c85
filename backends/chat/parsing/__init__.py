"""Splits a streamed reply into reasoning, content and tool calls."""
