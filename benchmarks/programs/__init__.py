"""Agent programs behind the gateway."""
