"""Works out an agent's harness from its trajectories, so that a branch's new turns look like its recorded ones."""

from collections import Counter
from collections.abc import Iterable
from os.path import commonprefix
from typing import TypeVar, get_args

from replay.actions.code import cut_after_code, extract_code
from replay.actions.thinking import strip_thinking
from replay.importers.harness.boilerplate import Boilerplate
from replay.importers.harness.output_wrapper import before_cut, unwrap
from replay.limits import MAX_OUTPUT_CHARS, MAX_STEPS
from replay.records import Agent, Fidelity, Step, Trajectory
from replay.settings.loader import Table, merge
from replay.settings.schema import OUTPUT, ActorSettings, CodeRule
from replay.store.run import Run
from replay.worlds.bfcl.task_ids import MOST_STEPS

T = TypeVar("T")
RULES: tuple[CodeRule, ...] = get_args(CodeRule)
_UNPRINTED = ("Execution successful.", "Execution failed.", "No code available")
_PROBE_CHARS, _LONGEST_WRAPPING = 100, 400
_DEFAULTS = ActorSettings()
_VARIES = "the text around its outputs changes with the task or the step, and new turns get only what is common"


def learn_conventions(run: Run) -> None:
    """Bring each agent's settings, and how far they continue each of its trajectories, up to date with the run."""
    evidence = {name: _Evidence() for name in run.header.agents}
    fidelities, marked = dict[str, Fidelity](), set[str]()
    for trajectory in run.trajectories:
        if origin := trajectory.origin:
            fidelities[trajectory.id] = origin.fidelity
            marked.update([trajectory.id] if _VARIES in (origin.reason or "") else [])
            if trajectory.replayable:
                evidence[trajectory.actor].add(trajectory)
    agents = {
        name: agent.model_copy(update={"settings": merge(evidence[name].settings(agent), agent.sampling, agent.chosen)})
        for name, agent in run.header.agents.items()
    }
    run.update(agents=agents)
    for name in sorted(marked ^ {name for own in evidence.values() for name in own.frames.misfits()}):
        fidelities[name] = _mark(run, run.find(name), varies=name not in marked)
    counts = Counter(fidelities.values())
    note = (
        f"Of {counts.total()} imported trajectories, {counts['approximate']} can be replayed only approximately, and "
        f"{counts['not replayable']} not at all."
    )
    run.note("import", note if counts.total() > counts["exact"] else None)


def _mark(run: Run, trajectory: Trajectory, *, varies: bool) -> Fidelity:
    origin = trajectory.origin
    assert origin
    doubts = [doubt for doubt in (origin.reason or "").split("; ") if doubt not in ("", _VARIES)] + [_VARIES] * varies
    now = origin.model_copy(
        update={"fidelity": "approximate" if doubts else "exact", "reason": "; ".join(doubts) or None}
    )
    run.trajectories.put(trajectory.model_copy(update={"origin": now}))
    return now.fidelity


def _commonest(counts: Counter[T]) -> T | None:
    return max(counts, key=counts.__getitem__, default=None)


class _Evidence:
    def __init__(self) -> None:
        self.frames = Boilerplate()
        self._rules: Counter[str] = Counter()
        self._befores: Counter[str] = Counter()
        self._afters: dict[bool, Counter[str]] = {True: Counter(), False: Counter()}
        """By whether the output was printed, and so ended in a newline."""
        self._cuts: Counter[tuple[int, str]] = Counter()
        self._suffixes: Counter[str] = Counter()
        self._kept_more = self._kept_thinking = False
        self._most_turns = self._most_shown = self._most_tokens = self._turn_tokens = self._most_result = 0

    def add(self, trajectory: Trajectory) -> None:
        origin = trajectory.origin
        assert origin
        # Turns of the user's that an episode never reached need steps too.
        self._most_turns = max(self._most_turns, len(trajectory.steps) * (2 if trajectory.calls_tools else 1))
        self._most_turns = max(self._most_turns, MOST_STEPS if origin.kind == "bfcl" else 0)
        self._turn_tokens = max(self._turn_tokens, origin.turn_tokens or 0)
        # Without its prompt, an agent is told to write as this product's own actors do.
        for step in trajectory.steps if origin.has_prompt else ():
            self._most_tokens = max(self._most_tokens, step.tokens)
            if step.calls is not None:
                self._most_result = max([self._most_result, *(len(call.result or "") for call in step.calls)])
                continue
            self._rules.update(rule for rule in RULES if extract_code(step.reply, rule).split() == step.code.split())
            if step.added and len(step.added) > 1:
                said = step.added[0].content
                self._kept_thinking |= strip_thinking(said) != said.strip()
                self._kept_more |= not cut_after_code(said).startswith(said.rstrip())
                self._suffixes[said[len(said.rstrip()) :]] += 1
                frame = self._add_output(step, step.added[1].content)
                # A reply without code is often answered by a nudge, which is no output.
                if frame and step.code:
                    self.frames.add(trajectory, *frame)

    def _add_output(self, step: Step, observation: str) -> tuple[str, str] | None:
        """What stands before and after the output, if all of that was found."""
        kept = before_cut(step.output)
        output = step.output.rstrip() if kept is None else kept + "\0"
        known, inside = unwrap(observation)
        # An output that was cut short cannot be found by its beginning.
        short = before_cut(inside)
        start = len(known) if short else observation.find(output[:_PROBE_CHARS], len(known))
        if not output or not 0 <= start <= _LONGEST_WRAPPING:
            return None
        shown = len(commonprefix([short or observation[start:], output]))
        after = observation[start + shown :]
        if len(after) > _LONGEST_WRAPPING and (shown < len(output) or not known):
            return None
        self._befores[observation[:start]] += 1
        if shown < len(output):
            self._cuts[shown, after] += 1
            return None
        self._afters[not output.startswith(_UNPRINTED)][after] += 1
        self._most_shown = max(self._most_shown, shown)
        return observation[:start], after

    def settings(self, agent: Agent) -> Table:
        found: Table = {"max_turns": min(max(self._most_turns, _DEFAULTS.max_turns), MAX_STEPS)}
        if self._most_result > _DEFAULTS.output_chars:
            found["output_chars"] = MAX_OUTPUT_CHARS
        if self._turn_tokens or self._most_tokens:
            found["turn_tokens"] = self._turn_tokens or max(_DEFAULTS.turn_tokens, 2 * self._most_tokens)
            # No log tells of a limit for the whole episode.
            found["max_tokens"] = found["max_turns"] * max(found["turn_tokens"], self._most_tokens)
        if self._rules:
            found["code_rule"] = max(RULES, key=lambda rule: (self._rules[rule], rule == agent.code_rule))
        if self._suffixes:
            takes_one = found.get("code_rule") in ("first_python", "python_or_reply")
            found |= {"cut_reply": takes_one and not self._kept_more, "keep_thinking": self._kept_thinking}
            found["reply_suffix"] = _commonest(self._suffixes)
        return found | dict(self._wrapping())

    def _wrapping(self) -> Iterable[tuple[str, object]]:
        before = _commonest(self.frames.common_parts("before", self._befores))
        printed, unprinted = (_commonest(self.frames.common_parts("after", self._afters[p])) for p in (True, False))
        if before is None or (printed is None and unprinted is None):
            return
        if printed is not None and unprinted is not None:
            keeps = printed == f"\n{unprinted}"
        elif printed is not None:
            keeps = printed == "\n" or printed.startswith("\n\n")
        else:
            keeps = bool(unprinted and unprinted[0] != "\n")
        after = (unprinted or "") if printed is None else printed[keeps:]
        if OUTPUT not in before + after:
            yield from (("output_template", before + OUTPUT + after), ("strip_output", not keeps))
        if cut := _commonest(self._cuts):
            # Where the output goes on as its mark begins, the cut seems to lie a little further.
            chars, rest = min((c for c in self._cuts if 0 <= cut[0] - c[0] <= 3), key=lambda c: c[0])
            mark = self.frames.cut_mark(rest, after)
            yield from (("output_chars", max(1, min(chars, MAX_OUTPUT_CHARS))), ("cut_mark", mark))
        else:
            uncut = self._most_shown > _DEFAULTS.output_chars
            yield "output_chars", MAX_OUTPUT_CHARS if uncut else _DEFAULTS.output_chars
