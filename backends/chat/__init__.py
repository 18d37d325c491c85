"""Conversations: messages, chat templates, reply formats, grammars and parsing."""
