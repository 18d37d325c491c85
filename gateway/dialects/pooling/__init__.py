"""The routes of vLLM for classifiers and reward models."""
