"""From a request to tokens and back. Knows nothing of HTTP."""
