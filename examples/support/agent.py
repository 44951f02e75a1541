"""A shop's support desk in the OpenAI Agents SDK. Only the first and the last line of `main` are there for curator.

Run it as `python agent.py [MODEL]`. MODEL plays the customer, who otherwise only gives the order's number.
"""

import json
import sys
from dataclasses import dataclass, field

from agents import Agent, GuardrailFunctionOutput, RunContextWrapper, Runner, function_tool, input_guardrail
from agents.exceptions import AgentsException

MODEL = "gpt-5-mini"
TRIAGE = "You are a shop's front desk. Transfer every return to the returns agent."
RETURNS = "You handle a shop's returns. Settle each with the tools. If you lack the order's number, ask for it."


@dataclass
class Shop:
    order: str
    days_ago: int
    done: list[str] = field(default_factory=list)

    def settle(self, order: str, how: str) -> str:
        if order != self.order:
            return "There is no such order."
        self.done.append(how)
        return "Done."


@function_tool
def get_order(shop: RunContextWrapper[Shop], order: str) -> str:
    """Look up an order."""
    if order != shop.context.order:
        return "There is no such order."
    return f"Bought {shop.context.days_ago} days ago. Up to 30 days we refund. After that we give store credit."


@function_tool
def refund(shop: RunContextWrapper[Shop], order: str) -> str:
    """Pay an order back."""
    return shop.context.settle(order, "refund")


@function_tool
def give_credit(shop: RunContextWrapper[Shop], order: str) -> str:
    """Give store credit for an order."""
    return shop.context.settle(order, "credit")


@input_guardrail(run_in_parallel=False)
def no_passwords(shop: RunContextWrapper[Shop], agent: Agent, said: object) -> GuardrailFunctionOutput:
    return GuardrailFunctionOutput(None, tripwire_triggered="my password is" in str(said).lower())


returns = Agent("returns", instructions=RETURNS, model=MODEL, tools=[get_order, refund, give_credit])
triage = Agent("triage", instructions=TRIAGE, model=MODEL, handoffs=[returns], input_guardrails=[no_passwords])


def customer_says(question: str, shop: Shop) -> str:
    if len(sys.argv) < 2:
        return f"It is order {shop.order}."
    role = f"You are returning order {shop.order} to a shop. Answer its agent in one sentence."
    return Runner.run_sync(Agent("customer", instructions=role, model=sys.argv[1]), question).final_output


def serve(request: str, shop: Shop) -> None:
    try:
        result = Runner.run_sync(triage, request, context=shop)
        for _ in range(2):
            if not shop.done:
                answer = {"role": "user", "content": customer_says(result.final_output, shop)}
                result = Runner.run_sync(result.last_agent, [*result.to_input_list(), answer], context=shop)
    except AgentsException as error:  # A guardrail, too many turns, or a tool that the model made up.
        shop.done.append(type(error).__name__)


def main() -> None:
    task = json.load(sys.stdin)
    shop = Shop(task["order"], task["days_ago"])
    serve(task["instruction"], shop)
    print(json.dumps({"passed": shop.done == [task["expected"]], "reason": f"It did {shop.done}."}))


if __name__ == "__main__":
    main()
