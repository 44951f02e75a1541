"""A user's agent program as a world. Its calls to a model pass through a gateway, and each call is a step."""
