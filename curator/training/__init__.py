"""Train curator adapters."""
