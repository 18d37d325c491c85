"""The bookkeeping of the KV cache: who holds which blocks, and which can be reused."""
