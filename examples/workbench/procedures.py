"""How each of WorkBench's training templates is solved, as the calls to make. The key is the template's scenario."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date, datetime, timedelta

TODAY = date(2023, 11, 30)
LAST_WEEK = {"date_min": "2023-11-20", "date_max": "2023-11-26"}
CRM = "customer_relationship_manager_"
FULL_NAME = r"(?!Add|Can|Delete|Update)([A-Z][a-z]+ [A-Z][a-z]+)"


@dataclass(frozen=True)
class Move:
    tool: str
    arguments: dict
    """Those that the request gives."""
    rest: str = ""
    """Where the others come from."""


PROCEDURES: dict[str, Callable[[str], list[Move]]] = {}


def solves(scenario: str) -> Callable:
    return lambda procedure: PROCEDURES.setdefault(scenario, procedure)


def part(request: str, *patterns: str) -> str:
    """The group of the first pattern that is found."""
    for pattern in patterns:
        if found := re.search(pattern, request):
            return found[1]
    raise LookupError(f"{request!r} has nothing like {patterns[0]}")


def day_in(request: str) -> date:
    if weekday := re.search(r"on (\w+day)", request):
        return next(day for ahead in range(1, 8) if f"{(day := TODAY + timedelta(ahead)):%A}" == weekday[1])
    return datetime.strptime(part(request, r"on ([A-Z]\w+ \d+)") + " 2023", "%B %d %Y").date()


def time_in(request: str) -> datetime:
    """Meetings are from 9 to 6."""
    hour, _, minute = part(request, r"(?:at|before|after) (\d+(?::\d\d)?)\b").partition(":")
    day = day_in(request)
    return datetime(day.year, day.month, day.day, int(hour) + (12 if int(hour) < 9 else 0), int(minute or 0))


def find_address(name: str) -> Move:
    return Move("company_directory_find_email_address", {"name": name})


def events_between(first: object, last: object) -> Move:
    return Move("calendar_search_events", {"time_min": str(first), "time_max": str(last), "page_size": 20})


def coming_events(request: str) -> Move:
    name = part(request, r"next (.+?) meeting(?: to |\??$)")
    return Move("calendar_search_events", {"query": name, "time_min": f"{TODAY} 23:59:00", "page_size": 20})


@solves("calendar-8a2bc4")
def cancel_part_of_a_day(request: str) -> list[Move]:
    day, time = day_in(request), time_in(request)
    span = (f"{day} 00:00:00", time - timedelta(minutes=1)) if "before" in request else (time, f"{day} 23:59:59")
    return [events_between(*span), Move("calendar_delete_event", {}, "the event_id of each event in the result")]


@solves("calendar-8ee266")
def catch_up_if_not_met(request: str) -> list[Move]:
    name, days = part(request, r"with (?!them)(\w+)"), int(part(request, r"last (\d+) days"))
    since = {"query": name, "time_min": f"{TODAY - timedelta(days)} 00:00:00", "time_max": f"{TODAY} 23:59:00"}
    tomorrow = TODAY + timedelta(1)
    rest = "that address and, as event_start, the first free half hour from 09:00, unless the first search found one"
    return [
        Move("calendar_search_events", since),
        events_between(f"{tomorrow} 00:00:00", f"{tomorrow} 23:59:59"),
        find_address(name),
        Move("calendar_create_event", {"event_name": "catch-up", "duration": "30"}, rest),
    ]


@solves("calendar-9b4f1c")
def rename_next_event(request: str) -> list[Move]:
    change = {"field": "event_name", "new_value": part(request, r"meeting to (.+?)\??$")}
    return [coming_events(request), Move("calendar_update_event", change, "the event_id of the last event listed")]


@solves("calendar-b0a51f")
def cancel_first_of_a_day(request: str) -> list[Move]:
    day = day_in(request)
    search = events_between(f"{day} 00:00:00", f"{day} 23:59:59")
    return [search, Move("calendar_delete_event", {}, "the event_id of the last event listed, which is the earliest")]


@solves("calendar-e09b44")
def cancel_next_event(request: str) -> list[Move]:
    return [coming_events(request), Move("calendar_delete_event", {}, "the event_id of the last event listed")]


@solves("calendar-f694bd")
def create_event(request: str) -> list[Move]:
    length = float(part(request, r"([\d.]+) (?:hour|minute)")) * (60 if " hour " in request else 1)
    name = part(request, r"called (.+) on [A-Z]\w+ \d")
    event = {"event_name": name, "event_start": str(time_in(request)), "duration": f"{length:.0f}"}
    person = part(request, r"with (\w+)")
    return [find_address(person), Move("calendar_create_event", event, "that address as participant_email")]


def search_emails(query: str, **dates: str) -> Move:
    return Move("email_search_emails", {"query": query, **dates})


def recipient_in(request: str) -> str:
    return part(request, r"^(\w+) needs", r"to (\w+)\??$")


@solves("email-8175a9")
def reply_about(request: str) -> list[Move]:
    query = part(request, r"(\w+)'s last") + " " + part(request, r"about '(.+?)' with")
    reply = {"body": part(request, r"' with '([^.]+\.)")}
    return [search_emails(query), Move("email_reply_email", reply, "the email_id of the first email listed")]


@solves("email-bf97a5")
def forward_last_weeks(request: str) -> list[Move]:
    query = part(request, r"from (\w+)") + " " + part(request, r"about '(.+)'")
    forward = Move("email_forward_email", {}, "that address as recipient, for the email_id of each email listed")
    return [search_emails(query, **LAST_WEEK), find_address(recipient_in(request)), forward]


@solves("email-c3c3e8")
def forward_latest(request: str) -> list[Move]:
    forward = Move("email_forward_email", {}, "that address as recipient and the email_id of the first email listed")
    return [search_emails(part(request, r"from (\w+)")), find_address(recipient_in(request)), forward]


@solves("email-de15fa")
def send_email(request: str) -> list[Move]:
    subject = {"subject": part(request, r"title it '(.+)'")}
    send = Move("email_send_email", subject, "that address as recipient and the body exactly as it is in the request")
    return [find_address(part(request, r"email to (\w+)")), send]


@solves("email-e090af")
def reply_to_latest(request: str) -> list[Move]:
    reply = Move("email_reply_email", {"body": part(request, r"with '(.+)'")}, "the email_id of the first email listed")
    return [search_emails(part(request, r"from (\w+)")), reply]


def tasks_of(request: str, list_name: str) -> list[Move]:
    search = Move("project_management_search_tasks", {"list_name": list_name}, "that address as assigned_to_email")
    return [find_address(part(request, r"(\w+)'s", r"^(\w+) is")), search]


def move_each(list_name: str) -> Move:
    change = {"field": "list_name", "new_value": list_name}
    return Move("project_management_update_task", change, "the task_id of each task in the result")


@solves("projects-b1692d")
def shelve_unfinished(request: str) -> list[Move]:
    return [*tasks_of(request, "In Progress"), move_each("Backlog")]


@solves("projects-c16591")
def complete_reviewed(request: str) -> list[Move]:
    return [*tasks_of(request, "In Review"), move_each("Completed")]


@solves("projects-cb6bc5")
def add_task(request: str) -> list[Move]:
    task = {
        "task_name": part(request, r"called (.+) to the .+ backlog", r"called (.+) and assign"),
        "list_name": "Backlog",
        "due_date": str(day_in(request)),
        "board": part(request, r"to the ([\w ]+?) backlog"),
    }
    create = Move("project_management_create_task", task, "that address as assigned_to_email")
    return [find_address(part(request, r"assign it to (\w+)")), create]


@solves("projects-fee499")
def reassign_most_urgent(request: str) -> list[Move]:
    rest = "that address as new_value and the task_id with the earliest due_date"
    update = Move("project_management_update_task", {"field": "assigned_to_email"}, rest)
    return [*tasks_of(request, "Backlog"), find_address(part(request, r"reassign it to (\w+)")), update]


def find_customer(request: str) -> Move:
    return Move(f"{CRM}search_customers", {"customer_name": part(request, FULL_NAME)})


@solves("crm-a24e15")
def delete_customer(request: str) -> list[Move]:
    return [find_customer(request), Move(f"{CRM}delete_customer", {}, "the customer_id from the result")]


@solves("crm-aa0cf2")
def add_lead(request: str) -> list[Move]:
    lead = {"customer_name": part(request, FULL_NAME), "status": "Lead"}
    add = Move(f"{CRM}add_customer", lead, "that address as assigned_to_email and no other argument")
    return [find_address(part(request, r"to (\w+)\??$")), add]


@solves("crm-d68b10")
def set_status(request: str) -> list[Move]:
    change = {"field": "status", "new_value": part(request, r"to (qualified|won|lost|lead|proposal)").title()}
    return [find_customer(request), Move(f"{CRM}update_customer", change, "the customer_id from the result")]


@solves("crm-e0791c")
def hand_over_customers(request: str) -> list[Move]:
    search = {
        "assigned_to_email": part(request, r"(\w+)'s customers"),
        "product_interest": part(request, r"interested in (\w+)").title(),
        "page_size": 20,
    }
    heir = part(request, r"^Give (\w+)", r"^(\w+) is taking", r"proposal to (\w+)")
    rest = "that address as new_value, for each customer_id whose status is Qualified or Proposal"
    update = Move(f"{CRM}update_customer", {"field": "assigned_to_email"}, rest)
    return [Move(f"{CRM}search_customers", search), find_address(heir), update]
