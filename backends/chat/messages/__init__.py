"""The messages that clients send, and the parts inside them."""
