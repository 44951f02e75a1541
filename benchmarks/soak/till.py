"""The soak's tool world. Its results and its verdict show a lost state, a lost random state or a repeated call."""

import random

import curator

TASKS = 12


class Till:
    @staticmethod
    def tasks() -> list[dict[str, str | int]]:
        return [{"id": f"till-{n}", "instruction": f"Take {n}.", "price": n} for n in range(1, TASKS + 1)]

    def __init__(self, task: dict[str, int]) -> None:
        self.price, self.taken, self.receipts = task["price"], 0, random.Random(task["price"])

    @curator.tool
    def take(self, amount: int) -> dict[str, float]:
        """Take money from the customer."""
        self.taken += amount
        return {"taken": self.taken, "receipt": self.receipts.random()}

    def check(self, reply: str) -> bool:
        return self.taken == self.price + 1 and reply == "Done."
