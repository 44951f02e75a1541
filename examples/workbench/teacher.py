"""A teacher for WorkBench's training templates. It is a script, written by a model, that knows their procedures.

It reads only the request and the actor's calls. It sees no table and no answer, and declines any other template.
"""

import json

from procedures import PROCEDURES, Found, Move

from curator import Proposal, Repair, Trajectory

VAGUE = "Use the tools to look up what you need. Do not make up ids or addresses."


class Teacher:
    name = "WorkBench teacher"

    def propose(self, trajectory: Trajectory, draw: int = 0) -> Repair | Proposal:
        repairs = self.repairs(trajectory)
        if draw < len(repairs):
            return repairs[draw]
        return Proposal(raw="", repair=None, reason="the teacher has no further repair", abstained=True)

    def repairs(self, trajectory: Trajectory) -> list[Repair]:
        """From where the actor left the procedure, the rest of it. Then a vague hint there, which DPO sets against
        that, and the whole procedure from the start."""
        procedure = PROCEDURES.get(trajectory.scenario or "")
        try:
            moves = procedure(trajectory.instruction) if procedure and trajectory.steps else []
        except LookupError:  # The request is worded in a way that it does not know.
            moves = []
        if not moves:
            return []
        step_id, left = follow(trajectory, moves)
        repairs = [(step_id, as_hint(left)), (step_id, VAGUE), (0, as_hint(moves))]
        return [Repair(step_id=step_id, repair_hint=hint) for step_id, hint in dict.fromkeys(repairs)]


def follow(trajectory: Trajectory, moves: list[Move]) -> tuple[int, list[Move]]:
    """The first step that does anything but the procedure's look-ups, and the moves that are still to be made."""
    left = moves
    for step_id, step in enumerate(trajectory.steps[:-1]):
        made = [move for move in left[:-1] if any(is_made(move, call) for call in step.calls or ())]
        if not made or len(made) < len(step.calls):
            return step_id, left
        left = [move for move in left if move not in made]
    return len(trajectory.steps) - 1, left


def is_made(move: Move, call) -> bool:
    if call.name != move.tool or call.failed or isinstance(call.arguments, str):
        return False
    given, wanted = (
        {key: str(value).casefold() for key, value in arguments.items() if value not in (None, "")}
        for arguments in (call.arguments, move.arguments)
    )
    return given == wanted


def as_hint(moves: list[Move]) -> str:
    """In two sentences. Unless told otherwise, Granite adds filters, makes up an id, or stops after the look-up.

    It follows the first call best in words, and the later ones as JSON.
    """
    first, *later = moves
    if not later:
        return f"Call {as_json(first)}."
    arguments = ", ".join(f"{key} {shown(value)}" for key, value in first.arguments.items())
    opening = f"Call {first.tool} with {arguments} and no other argument, and wait for its result."
    return f"{opening} Then do not answer me yet, but call {', and then call '.join(map(as_json, later))}."


def as_json(move: Move) -> str:
    arguments = ", ".join(f'"{key}": {shown(value)}' for key, value in move.arguments.items())
    return f"{move.tool} with exactly {{{arguments}}}"


def shown(value: object) -> str:
    return f"<{value}>" if isinstance(value, Found) else json.dumps(value)
