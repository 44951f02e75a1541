"""The world of the stored samples. Its hash is in their identities, so it must not change."""

import curator


class Desk:
    @staticmethod
    def tasks():
        splits = {"red": "train", "blue": "train", "green": "validation", "grey": "dev"}
        return [{"id": name, "instruction": f"Open the {name} drawer.", "split": own} for name, own in splits.items()]

    def __init__(self, task: dict):
        self.opened = False

    @curator.tool
    def unlock(self, key: int) -> str:
        """Try a key."""
        if key != 7:
            raise ValueError("wrong key")
        self.opened = True
        return "open"

    def check(self, reply: str) -> bool:
        return self.opened
