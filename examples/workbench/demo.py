"""A few tasks of our own in WorkBench's office, for `curator demo --real`. They need no task files."""

import json

from world import SYSTEM, WorkBench

CRM = "customer_relationship_manager"
DELETE, SET_STATUS = "crm-a24e15", "crm-d68b10"
"""The scenarios under which the teacher knows their procedures."""


def task(name: str, scenario: str, request: str, tool: str, **arguments: str) -> dict:
    about = {"id": name, "scenario": scenario, "instruction": request, "system": SYSTEM}
    return about | {"domain": CRM, "answer": [{"name": f"{CRM}_{tool}", "arguments": json.dumps(arguments)}]}


class Demo(WorkBench):
    @staticmethod
    def tasks() -> list[dict]:
        won = {"customer_id": "00000005", "field": "status", "new_value": "Won"}
        return [
            task(
                "left",
                DELETE,
                "Rahul Davis has left us. Delete that customer.",
                "delete_customer",
                customer_id="00000004",
            ),
            task(
                "asked",
                DELETE,
                "Take our customer Jessie Wilson out of the CRM.",
                "delete_customer",
                customer_id="00000001",
            ),
            task(
                "signed", SET_STATUS, "Quinn Garcia has signed, so set that customer to won.", "update_customer", **won
            ),
        ]
