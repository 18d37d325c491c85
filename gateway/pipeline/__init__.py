"""Runs a dialect's parser and encoder, on a thread where they have much to do."""
