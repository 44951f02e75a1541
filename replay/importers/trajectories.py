"""Turns transcripts into a run's trajectories."""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import cast

from replay.actions.code import cut_after_code, extract_code
from replay.actions.conversation import exchange
from replay.actions.malformed import holds_call
from replay.actions.thinking import strip_thinking
from replay.actions.tool_calls import tool_step, with_ids
from replay.endpoints.addresses import check_url
from replay.errors import BadInput
from replay.files import digest
from replay.importers.accounting import unplaced
from replay.importers.batch import UNKNOWN, Imported, open_batch
from replay.importers.harness.output_wrapper import unwrap
from replay.importers.sources import read_sources
from replay.importers.transcript import Skipped, Transcript, Turn, valid_task_id
from replay.importers.worlds import KnownTasks, fit_to
from replay.limits import MAX_OUTPUT_CHARS, MAX_RECORD_BYTES, MAX_STEPS
from replay.protocols import TaskSet
from replay.records import FAILURE, Agent, Fidelity, Message, Origin, Step, Trajectory
from replay.settings.loader import Table, validate
from replay.settings.schema import ActorSettings, CodeRule
from replay.store.storable import storable

_VERBATIM = ActorSettings(keep_thinking=True, output_chars=MAX_OUTPUT_CHARS)
_PLACE = re.compile(r", (?:line |sample)")
_NO_TASK = "neither the log nor its path names a task. Import it with --task, or with the --world that has its task"


def import_paths(
    paths: Sequence[Path],
    folder: Path,
    actor: Table | None = None,
    task_id: str | None = None,
    tasks: TaskSet | None = None,
) -> Imported:
    """`actor` holds settings that the logs lack or have wrong. Its `name` and `task_id` fill only gaps, and so
    do the world's `tasks`."""
    known = KnownTasks(tasks) if tasks else None
    chosen = dict(actor or {})
    given = validate(ActorSettings, chosen)
    model = chosen.pop("name", None)
    chosen = storable(chosen)
    if task_id is not None and not valid_task_id(task_id) and not (tasks and task_id in tasks.task_ids()):
        raise BadInput(f"{task_id!r} is not a task id, such as 82e2fac_1")
    if given.url:
        check_url(given.url)
    result, batch = Imported(), None
    with ExitStack() as stack:
        for found in read_sources(paths, folder):
            if isinstance(found, Skipped):
                result.skipped.append(found)
                continue
            stated = found.task_id if known and found.task_id in known.ids else valid_task_id(found.task_id)
            found.task_id = stated or task_id or (known and known.find(found)) or found.guessed_task_id
            found.code_rule = given.code_rule if "code_rule" in chosen else found.code_rule
            try:
                trajectory = to_trajectory(found)
            except BadInput as error:
                result.skipped.append(Skipped(Path(_PLACE.split(found.source)[0]), f"{found.source} {error}"))
                continue
            batch = batch or stack.enter_context(open_batch(folder, result))
            name = found.model or found.assumed_model or model
            agent = Agent(model=name, sampling=storable(found.sampling), code_rule=found.code_rule, chosen=chosen)
            task = tasks.task(trajectory.task_id) if tasks and known and trajectory.task_id in known.ids else None
            batch.store(fit_to(task, trajectory) if task else trajectory, agent, found)
            result.worlds.update(filter(None, [found.world]))
            result.dropped_fields.update(found.dropped_fields)
    return result


def to_trajectory(transcript: Transcript) -> Trajectory:
    turns = transcript.turns
    # An episode that a server's error ended before its first step is counted too, though never scored.
    if len(turns) > MAX_STEPS or not (turns or (transcript.interruption and transcript.world)):
        raise BadInput(f"has {len(turns)} steps, and the limit is {MAX_STEPS}" if turns else "holds no step")
    validate(ActorSettings, transcript.sampling, "its sampling settings")
    for turn in turns:
        if turn.output is None and turn.added and len(turn.added) > 1:
            turn.output = unwrap(turn.added[1].content)[1]
    rule = cast(CodeRule | None, transcript.code_rule) or _guess_rule(turns)
    calls_tools = any(turn.calls is not None for turn in turns)
    steps = _tool_steps(turns, verbatim=transcript.kind != "bfcl") if calls_tools else [_step(t, rule) for t in turns]
    if any(_was_cut(step) for step in steps if step.calls is None):
        # A curator would take the code after the cut for code that ran.
        steps = [step.model_copy(update={"reply": cut_after_code(step.reply)}) for step in steps]
    fidelity, reason = _fidelity(transcript, steps)
    task_id = transcript.task_id or UNKNOWN
    said = [[message.content for message in transcript.prompt], [step.reply for step in steps]]
    if calls_tools:
        said += [[step.code for step in steps], [message.content for step in steps for message in step.followup]]
    if transcript.faulted and transcript.verdict and not transcript.verdict.passed:
        transcript.verdict = None
    trajectory = Trajectory(
        id=f"{task_id}-{digest([transcript.model, said])[:8]}",
        task_id=task_id,
        scenario=transcript.scenario or (task_id if calls_tools else None),
        tools=transcript.tools,
        actor=UNKNOWN,
        instruction=transcript.instruction,
        messages=transcript.prompt or [Message(role="user", content="")],
        steps=steps,
        verdict=transcript.verdict,
        origin=Origin(
            source=transcript.source.encode(errors="backslashreplace").decode(),
            kind=transcript.kind,
            fidelity=fidelity,
            reason=reason,
            split=transcript.split,
            engine_version=transcript.engine_version,
            data_version=transcript.data_version,
            verdict=transcript.verdict,
            has_prompt=bool(transcript.prompt),
            has_code=all(turn.code is not None for turn in turns),
            missing_outputs=[step_id for step_id, turn in enumerate(turns) if _lacks_output(turn)],
            turn_tokens=transcript.turn_tokens,
            interruption=transcript.interruption,
            entry=digest([transcript.entry or said, transcript.model, transcript.sampling])[:32],
        ),
    )
    if len(trajectory.model_dump_json().encode()) > MAX_RECORD_BYTES // 2:
        raise BadInput(f"is an episode of over {MAX_RECORD_BYTES >> 21} MiB")
    return trajectory


def _step(turn: Turn, rule: CodeRule) -> Step:
    return Step(
        reply=turn.whole_reply,
        code=extract_code(turn.reply, rule) if turn.code is None else turn.code,
        output=(turn.output or "")[:MAX_OUTPUT_CHARS],
        tokens=turn.tokens,
        prompt_tokens=turn.prompt_tokens,
        added=turn.added if turn.added and len(turn.added) > 1 else None,
        saw=turn.saw,
        failed=(turn.output or "").startswith(FAILURE) if turn.failed is None else turn.failed,
    )


def _tool_steps(turns: Sequence[Turn], *, verbatim: bool) -> list[Step]:
    steps, taken = [], set[str]()
    for number, turn in enumerate(turns):
        calls = with_ids(turn.calls or (), number, taken)
        taken.update(call.id for call in calls)
        fields = {key: getattr(turn, key) for key in ("followup", "written", "saw", "tokens", "prompt_tokens")}
        step = tool_step(turn.whole_reply, calls, echo=turn.sent_back, added=turn.added, **fields)
        altered = turn.reply.strip() and strip_thinking(step.reply) != turn.reply
        if verbatim and altered and not turn.added and not _lacks_output(turn):
            # Its harness sent the reply back as it was, with any thinking in it.
            step = step.model_copy(update={"added": exchange(step.model_copy(update={"reply": turn.reply}), _VERBATIM)})
        steps.append(step)
    return steps


def _lacks_output(turn: Turn) -> bool:
    return turn.output is None if turn.calls is None else any(call.result is None for call in turn.calls)


def _was_cut(step: Step) -> bool:
    said, reply = strip_thinking(step.added[0].content) if step.added else None, strip_thinking(step.reply)
    return said == cut_after_code(reply) != reply and step.code.split() == extract_code(reply, "first_python").split()


def _guess_rule(turns: Sequence[Turn]) -> CodeRule:
    """For a log that does not hold the code which ran. `curator check` tries the others if this one is wrong."""
    blockless = [turn for turn in turns if not extract_code(turn.reply, "first_python")]
    ran = [turn for turn in blockless if turn.output and "no code" not in turn.output.lower()]
    if len(blockless) == len(turns):
        return "first" if any("```" in turn.reply for turn in turns) else "reply" if ran else "first_python"
    return "first" if any("```" in turn.reply for turn in ran) else "python_or_reply" if ran else "first_python"


def _fidelity(transcript: Transcript, steps: Sequence[Step]) -> tuple[Fidelity, str | None]:
    sent = [message for step in steps for message in exchange(step, _VERBATIM)]
    # The last step is in no request.
    doubts = unplaced(transcript.logged, [*transcript.prompt, *sent, *steps[-1:]], transcript.doubts, transcript.record)
    if any(not step.code and holds_call(step.reply, transcript.tools) for step in steps):
        doubts.append("a reply holds a call as text, in a form that is not read")
    if obstacle := transcript.obstacle or (None if transcript.task_id else _NO_TASK):
        return "not replayable", "; ".join([obstacle, *(doubts if transcript.turns else ())])
    if any(len(turn.output or "") > MAX_OUTPUT_CHARS and not turn.added for turn in transcript.turns):
        doubts.append(f"an output was cut to {MAX_OUTPUT_CHARS:,} characters")
    if not transcript.prompt:
        doubts.insert(0, "the log has no prompt, so branches open with actor.prompt")
    elif not doubts and any(step.added is None and step.calls is None for step in steps[:-1]):
        doubts.append("the log does not hold every output as the agent saw it")
    return ("approximate", "; ".join(doubts)) if doubts else ("exact", None)
