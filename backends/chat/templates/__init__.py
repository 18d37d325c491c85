"""Renders a conversation as a prompt, with the chat template of a model."""
