"""Proves on the hardware at hand that results do not depend on load or settings."""
