"""The rehearsal of a config: the real command of each part that it names, at a tiny size."""
