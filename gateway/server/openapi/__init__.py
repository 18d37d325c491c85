"""The OpenAPI description, made from the routes and the request models."""
