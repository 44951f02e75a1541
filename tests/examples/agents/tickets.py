"""What the agents in this folder share: the task, three tools and the check. Each run makes a new ticket id."""

import json
import sys
import uuid

task = json.load(sys.stdin)
RULES, TICKET, done = "You are the front desk.", uuid.uuid4().hex, []


def open_ticket() -> str:
    """Open a ticket."""
    return f"ticket {TICKET}"


def note(ticket: str) -> str:
    """Write a note."""
    done.append(("note", ticket))
    return "done"


def close(ticket: str) -> str:
    """Close a ticket."""
    done.append(("close", ticket))
    return "done"


TOOLS = [open_ticket, note, close]


def judge(last_words):
    print(json.dumps({"passed": done == [("note", TICKET), ("close", TICKET)] and last_words == "Closed."}))
