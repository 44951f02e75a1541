"""A world of one's own with several scenarios, and an actor and a curator for it whose behaviour is known."""

import re

import curator

CUSTOMERS = ["Ana", "Ben", "Cy", "Di", "Eve", "Flo", "Gus", "Hal", "Ida", "Jo", "Kit", "Lou"]
SPLITS = ["train"] * 4 + ["validation"] * 2 + ["dev"] * 2 + ["validation"] * 4
HINT, WRONG = "Refund the order before you finish.", "Refund order 1."


class Desk:
    @staticmethod
    def tasks():
        return [
            {"id": name, "instruction": f"Refund {name}'s order.", "order": 7 + number, "split": split}
            for number, (name, split) in enumerate(zip(CUSTOMERS, SPLITS, strict=True))
        ]

    def __init__(self, task):
        self.task, self.refunded = task, []

    @curator.tool
    def find_order(self, customer: str) -> int:
        """The number of a customer's order."""
        return 7 + CUSTOMERS.index(customer)

    @curator.tool
    def refund(self, order: int) -> str:
        """Refund an order."""
        self.refunded.append(order)
        return "refunded"

    def check(self, reply):
        return self.refunded == [self.task["order"]]


class Clerk:
    """It looks the order up. It refunds it only if it is told to, or if it is `diligent`, or for Di."""

    def __init__(self, name="Clerk", diligent=False):
        self.name, self.diligent = name, diligent

    def reply(self, request):
        results = [message.content for message in request.messages if message.role == "tool"]
        asked = " ".join(message.content for message in request.messages if message.role in ("system", "user"))
        customer = re.search(r"Refund (\w+)'s", asked)[1]
        if not results:
            return curator.Reply("", 8, calls=[curator.Call(name="find_order", arguments={"customer": customer})])
        if len(results) == 1 and (self.diligent or customer == "Di" or HINT in asked or WRONG in asked):
            order = 1 if WRONG in asked else int(results[0])
            return curator.Reply("", 8, calls=[curator.Call(name="refund", arguments={"order": order})])
        return "Done."


class Adviser:
    def __init__(self, hint=HINT):
        self.name = self.hint = hint

    def propose(self, trajectory, draw=0):
        return curator.Repair(step_id=len(trajectory.steps) - 1, repair_hint=self.hint)


class BrokenDesk(Desk):
    def check(self, reply):
        if self.task["id"] == "Ana" and self.refunded:
            raise KeyError("ledgr")
        return super().check(reply)
