"""OpenAI's API for typed questions about an input."""
