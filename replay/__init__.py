"""Play, rewind and judge episodes."""
