"""GGUF files: config, tokenizer, template and weights from the file alone."""
