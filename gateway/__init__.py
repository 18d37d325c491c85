"""The HTTP server, its configuration and the command line."""
