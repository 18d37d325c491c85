"""Writes what a reply may be as llguidance grammars, and follows a reply through them."""
