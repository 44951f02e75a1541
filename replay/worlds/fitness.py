"""Whether a world is fit for replay: what `curator world check` tries."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack
from dataclasses import asdict, replace
from typing import Any

from replay.errors import BadInput, Fault
from replay.protocols import Action, Engine, Judgement, Outcome, Task, TaskSet, Unrepeatable, World, closed_after
from replay.records import Call
from replay.worlds.fresh_values import FreshValues
from replay.worlds.splits import uses_of_tasks
from replay.worlds.tools.engine import ToolEngine
from replay.worlds.tools.tasks import OwnTasks

_PROBED_TASKS = 3
_EXAMPLES: dict[str, Any] = {"integer": 1, "number": 1, "boolean": True, "array": [], "object": {}, "null": None}


async def find_problems(tasks: TaskSet, task_ids: Sequence[str]) -> AsyncIterator[str]:
    """Each task is opened and judged untouched. On a few tasks of a user's class, each tool is called too."""
    for tool in tasks.definition.tools.values() if isinstance(tasks, OwnTasks) else ():
        for flaw in tool.flaws:
            yield flaw
    try:
        uses_of_tasks(tasks)
    except BadInput as overlap:
        yield str(overlap)
    # The worlds of one engine are copies of one process, and so draw the same random numbers, even with no seed.
    async with tasks.open() as engine, AsyncExitStack() as stack:
        later = await stack.enter_async_context(tasks.open()) if isinstance(tasks, OwnTasks) else None
        for number, task_id in enumerate(task_ids):
            try:
                _, untouched = await _play(await engine.open(task_id), [])
                if untouched.verdict.passed:
                    yield f"the check passes on the untouched task {task_id}, so an actor passes by doing nothing"
                if number < _PROBED_TASKS and later:
                    for problem in await _probe(engine, later, engine.task(task_id), untouched):
                        yield problem
            except (Fault, Unrepeatable) as fault:
                yield str(fault)


async def _probe(engine: Engine, later: ToolEngine, task: Task, untouched: Judgement) -> list[str]:
    """`later` stands for the engine of a later command."""
    # Twice over, so that tools which read come after those which write.
    calls = [_example_call(tool["function"], task) for tool in task.tools] * 2
    (first, judged), (second, judged_again) = [await _play(await own.open(task.id), calls) for own in (engine, later)]
    fresh = FreshValues()
    causes = "It may use random numbers, or keep state in a file or server that __init__ does not reset."
    problems = [
        f"{call.name} does not reproduce: from the same state it gave {one.results[0].text[:80]!r}, and then "
        f"{other.results[0].text[:80]!r}. {causes}"
        for call, one, other in zip(calls, first, second, strict=False)
        if one.results and other.results and fresh.match(asdict(one.results[0]), asdict(other.results[0]))
    ][:1]
    if first[-1].ending:
        return [*problems, f"{calls[len(first) - 1].name} ends the episode: {first[-1].output}"]
    if judged != judged_again or untouched != (await _play(await later.open(task.id), []))[1]:
        problems.append(f"the check does not reproduce: it gave two scores for the same steps. {causes}")
    async with closed_after(await later.open(task.id)) as world:
        branches = [await _play(await world.fork(), calls) for _ in range(0 if problems else 2)]
        if any(verdict != judged or _differ(first, outcomes) for outcomes, verdict in branches):
            problems.append(
                "state leaks between branches: two copies of one checkpoint differ after the same calls. "
                "Set engine.fork = false, so that each branch gets a new instance."
            )
        found = await world.ask({"op": "examine", "arguments": [[[call.name, call.arguments] for call in calls]]})
    return [*problems, *found.get("value", ())]


def _differ(first: list[Outcome], second: list[Outcome]) -> bool:
    """In more than fresh ids and times."""
    return FreshValues().match([*map(asdict, first)], [*map(asdict, second)]) is not None


async def _play(world: World, calls: Sequence[Call]) -> tuple[list[Outcome], Judgement]:
    """Closes the world."""
    outcomes = []
    async with closed_after(world):
        for call in calls:
            outcomes.append(await world.execute(Action(calls=[call])))
            if outcomes[-1].ending:
                break
        judged = await world.judge()
        # A reason may be worded anew each time.
        return outcomes, replace(judged, verdict=judged.verdict.model_copy(update={"reason": None}))


def _example_call(function: Any, task: Task) -> Call:
    """An argument is the task's key of that name, or else a plain value of its type."""
    schema = {"properties": {}} | function["parameters"]
    definitions = schema.get("$defs") or schema.get("definitions", {})

    def example(own: Any, depth: int = 0) -> Any:
        own = (own.get("anyOf") or own.get("oneOf") or [own])[0] if isinstance(own, dict) else {}
        own = definitions.get(own["$ref"].rpartition("/")[2], {}) if "$ref" in own else own
        if "properties" in own and depth < 5:
            return {key: example(own["properties"].get(key), depth + 1) for key in own.get("required") or ()}
        kind = own["type"][0] if isinstance(own.get("type"), list) else own.get("type", "")
        return own["enum"][0] if own.get("enum") else own.get("const", _EXAMPLES.get(kind, "a"))

    known = {key: value for key, value in task.details.items() if key in schema["properties"]}
    return Call(name=function["name"], arguments=example(schema) | known)
