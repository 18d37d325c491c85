"""Any causal language model that transformers loads: slower than our decoder, and not exact."""
