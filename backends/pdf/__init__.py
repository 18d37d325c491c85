"""Turns the PDFs in a conversation into text, and into pictures of their scanned pages."""
