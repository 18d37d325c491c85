"""Conversations: templates, grammars, tool calls and reasoning."""
