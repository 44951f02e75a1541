"""The Python API: the names in `curator.__all__`."""

from curator.api.analysis import StoredRun, compare, read_run, summarise, utility
from curator.api.learning import compare_actors, distil_actor, learn_lessons, make_dataset, train_actor
from curator.api.workbench import Workbench, import_logs, load_curator, open_run
from curator.curators.from_settings import render_curator_input
from curator.curators.protocol import Curator
from replay.errors import BadInput, Fatal, Fault
from replay.protocols import Actor, Reply, Request
from replay.records import Call, Message, Proposal, Repair, Row, Trajectory
from replay.worlds.tools.schemas import tool

__all__ = [
    "Actor",
    "BadInput",
    "Call",
    "Curator",
    "Fatal",
    "Fault",
    "Message",
    "Proposal",
    "Repair",
    "Reply",
    "Request",
    "Row",
    "StoredRun",
    "Trajectory",
    "Workbench",
    "compare",
    "compare_actors",
    "distil_actor",
    "import_logs",
    "learn_lessons",
    "load_curator",
    "make_dataset",
    "open_run",
    "read_run",
    "render_curator_input",
    "summarise",
    "tool",
    "train_actor",
    "utility",
]
