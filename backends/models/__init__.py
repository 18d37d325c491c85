"""Model families, written in operations that every runner implements."""
