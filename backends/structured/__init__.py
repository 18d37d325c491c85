"""Structured output, tool calls and reasoning."""
