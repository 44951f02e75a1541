"""In a file of its own, since every worker imports it."""

import curator

SYSTEM = "You are a clerk."


class Counter:
    """All but one customer want to pay. That one only asks, and must not be charged."""

    @staticmethod
    def tasks():
        splits = ["validation"] * 7 + ["train"] * 7
        tasks = [{"id": f"c{n}", "instruction": f"Settle bill {n}.", "split": split} for n, split in enumerate(splits)]
        tasks.append({"id": "reader", "instruction": "Read my bill.", "split": "validation"})
        return [task | {"system": SYSTEM} for task in tasks]

    def __init__(self, task):
        self.due, self.paid = task["instruction"].startswith("Settle"), False

    @curator.tool
    def pay(self) -> str:
        """Pay the bill."""
        self.paid = True
        return "paid"

    def check(self, reply):
        return {"passed": self.paid == self.due, "reason": "the ledger disagrees"}
