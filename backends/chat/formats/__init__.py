"""Describes how models write tool calls and reasoning, for both the grammar and the parser."""
