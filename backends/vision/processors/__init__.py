"""One module for each way of preparing pictures for a vision tower."""
