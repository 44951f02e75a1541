"""How each of WorkBench's training templates is solved, as the calls to make. The key is the template's scenario."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date, datetime, timedelta

TODAY = date(2023, 11, 30)
LAST_WEEK = {"date_min": "2023-11-20", "date_max": "2023-11-26"}
CRM = "customer_relationship_manager_"
FULL_NAME = r"(?!Add|Can|Delete|Update)([A-Z][a-z]+ [A-Z][a-z]+)"


class Found(str):
    """An argument that the request does not give, as where the actor finds it."""


ADDRESS = Found("that address")


@dataclass(frozen=True)
class Move:
    tool: str
    arguments: dict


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
    return Move("calendar_search_events", {"query": "", "time_min": str(first), "time_max": str(last), "page_size": 9})


def delete_event(which: str) -> Move:
    return Move("calendar_delete_event", {"event_id": Found(which)})


def coming_events(request: str) -> Move:
    name = part(request, r"next (.+?) meeting(?: to |\??$)")
    return Move("calendar_search_events", {"query": name, "time_min": f"{TODAY} 23:59:00"})


@solves("calendar-8a2bc4")
def cancel_part_of_a_day(request: str) -> list[Move]:
    day, time = day_in(request), time_in(request)
    span = (f"{day} 00:00:00", time - timedelta(minutes=1)) if "before" in request else (time, f"{day} 23:59:59")
    return [events_between(*span), delete_event("each event_id in the result")]


@solves("calendar-8ee266")
def catch_up_if_not_met(request: str) -> list[Move]:
    name, days = part(request, r"with (?!them)(\w+)"), int(part(request, r"last (\d+) days"))
    since = {"query": name, "time_min": f"{TODAY - timedelta(days)} 00:00:00", "time_max": f"{TODAY} 23:59:00"}
    tomorrow = TODAY + timedelta(1)
    start = Found("the first free half hour from 09:00")
    event = {"event_name": "catch-up", "participant_email": ADDRESS, "event_start": start, "duration": "30"}
    return [
        Move("calendar_search_events", since),
        events_between(f"{tomorrow} 00:00:00", f"{tomorrow} 23:59:59"),
        find_address(name),
        Move("calendar_create_event", event),
    ]


@solves("calendar-9b4f1c")
def rename_next_event(request: str) -> list[Move]:
    change = {"field": "event_name", "new_value": part(request, r"meeting to (.+?)\??$")}
    which = {"event_id": Found("the event_id of the last event listed")}
    return [coming_events(request), Move("calendar_update_event", which | change)]


@solves("calendar-b0a51f")
def cancel_first_of_a_day(request: str) -> list[Move]:
    day = day_in(request)
    search = events_between(f"{day} 00:00:00", f"{day} 23:59:59")
    return [search, delete_event("the event_id of the last event listed")]


@solves("calendar-e09b44")
def cancel_next_event(request: str) -> list[Move]:
    return [coming_events(request), delete_event("the event_id of the last event listed")]


@solves("calendar-f694bd")
def create_event(request: str) -> list[Move]:
    length = float(part(request, r"([\d.]+) (?:hour|minute)")) * (60 if " hour " in request else 1)
    name = part(request, r"called (.+) on [A-Z]\w+ \d")
    when = {"event_start": str(time_in(request)), "duration": f"{length:.0f}"}
    create = Move("calendar_create_event", {"event_name": name, "participant_email": ADDRESS} | when)
    return [find_address(part(request, r"with (\w+)")), create]


FIRST_EMAIL = {"email_id": Found("the email_id of the first email listed")}


def search_emails(query: str, **dates: str) -> Move:
    return Move("email_search_emails", {"query": query, **dates})


def recipient_in(request: str) -> str:
    return part(request, r"^(\w+) needs", r"to (\w+)\??$")


@solves("email-8175a9")
def reply_about(request: str) -> list[Move]:
    query = part(request, r"(\w+)'s last") + " " + part(request, r"about '(.+?)' with")
    reply = {"body": part(request, r"' with '([^.]+\.)")}
    return [search_emails(query), Move("email_reply_email", FIRST_EMAIL | reply)]


@solves("email-bf97a5")
def forward_last_weeks(request: str) -> list[Move]:
    query = part(request, r"from (\w+)") + " " + part(request, r"about '(.+)'")
    forward = Move("email_forward_email", {"email_id": Found("each email_id in the result"), "recipient": ADDRESS})
    return [find_address(recipient_in(request)), search_emails(query, **LAST_WEEK), forward]


@solves("email-c3c3e8")
def forward_latest(request: str) -> list[Move]:
    forward = Move("email_forward_email", FIRST_EMAIL | {"recipient": ADDRESS})
    return [find_address(recipient_in(request)), search_emails(part(request, r"from (\w+)")), forward]


@solves("email-de15fa")
def send_email(request: str) -> list[Move]:
    subject, body = part(request, r"title it '(.+)'"), Found("the text in my request, unchanged")
    send = Move("email_send_email", {"recipient": ADDRESS, "subject": subject, "body": body})
    return [find_address(part(request, r"email to (\w+)")), send]


@solves("email-e090af")
def reply_to_latest(request: str) -> list[Move]:
    reply = Move("email_reply_email", FIRST_EMAIL | {"body": part(request, r"with '(.+)'")})
    return [search_emails(part(request, r"from (\w+)")), reply]


def tasks_of(request: str, list_name: str) -> list[Move]:
    filters = {"task_name": "", "assigned_to_email": ADDRESS, "list_name": list_name, "due_date": "", "board": ""}
    search = Move("project_management_search_tasks", filters)
    return [find_address(part(request, r"(\w+)'s", r"^(\w+) is")), search]


def move_each(list_name: str) -> Move:
    change = {"task_id": Found("each task_id in the result"), "field": "list_name", "new_value": list_name}
    return Move("project_management_update_task", change)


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
        "assigned_to_email": ADDRESS,
        "list_name": "Backlog",
        "due_date": str(day_in(request)),
        "board": part(request, r"to the ([\w ]+?) backlog"),
    }
    create = Move("project_management_create_task", task)
    return [find_address(part(request, r"assign it to (\w+)")), create]


@solves("projects-fee499")
def reassign_most_urgent(request: str) -> list[Move]:
    which = {"task_id": Found("the task_id with the earliest due_date")}
    update = Move("project_management_update_task", which | {"field": "assigned_to_email", "new_value": ADDRESS})
    return [*tasks_of(request, "Backlog"), find_address(part(request, r"reassign it to (\w+)")), update]


CUSTOMER = {"customer_id": Found("the customer_id in the result")}


def find_customer(request: str) -> Move:
    return Move(f"{CRM}search_customers", {"customer_name": part(request, FULL_NAME)})


@solves("crm-a24e15")
def delete_customer(request: str) -> list[Move]:
    return [find_customer(request), Move(f"{CRM}delete_customer", CUSTOMER)]


@solves("crm-aa0cf2")
def add_lead(request: str) -> list[Move]:
    lead = {"customer_name": part(request, FULL_NAME), "assigned_to_email": ADDRESS, "status": "Lead"}
    add = Move(f"{CRM}add_customer", lead)
    return [find_address(part(request, r"to (\w+)\??$")), add]


@solves("crm-d68b10")
def set_status(request: str) -> list[Move]:
    change = {"field": "status", "new_value": part(request, r"to (qualified|won|lost|lead|proposal)").title()}
    return [find_customer(request), Move(f"{CRM}update_customer", CUSTOMER | change)]


@solves("crm-e0791c")
def hand_over_customers(request: str) -> list[Move]:
    search = {
        "assigned_to_email": part(request, r"(\w+)'s customers"),
        "product_interest": part(request, r"interested in (\w+)").title(),
    }
    heir = part(request, r"^Give (\w+)", r"^(\w+) is taking", r"proposal to (\w+)")
    which = {"customer_id": Found("each customer_id whose status is Qualified or Proposal")}
    update = Move(f"{CRM}update_customer", which | {"field": "assigned_to_email", "new_value": ADDRESS})
    return [Move(f"{CRM}search_customers", search), find_address(heir), update]
