"""What to do next with a run, as commands that work when pasted.

No world is loaded for this, since a run may be someone else's. So the commands that know more leave it in the run.
"""

import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from curator.curators.plugins import OWN
from curator.lessons.scenarios import FEWEST_SCENARIOS
from curator.plan.resolver import RunSettings
from curator.plan.runs import remembered_settings
from curator.repair.earlier import new_folder
from curator.repair.proven import is_proven
from curator.report.answers import counted
from curator.report.findings import Findings
from curator.report.page import NextStep
from curator.training.held_out import uses_in_run
from curator.worlds import STARTER
from replay.errors import BadInput
from replay.given import remember_given, was_given
from replay.protocols import TaskSet
from replay.records import Record
from replay.secrets import mask
from replay.settings.engines import AS_NAMED, PROGRAM
from replay.settings.keys import USUAL_VARIABLE, is_strange
from replay.store.jsonl import read_record, write_record
from replay.store.run import Run
from replay.worlds.footprint import Ledger
from replay.worlds.outside import ReachesOutside
from replay.worlds.splits import splits_of, use_of

_COLLECTION, _SPLITS = ".collection.json", ".splits.json"
_SEARCHED = 5
_OUTSIDE = "Its tools may reach outside their process, so add --outside shared or --outside separate to"


class Collection(Record):
    """How `curator collect` was last run."""

    folder: str
    flags: list[str]
    """All but --tasks and --out."""
    tasks: str | None


class Splits(Record):
    untrainable: list[str]
    """The run's tasks that nothing may be learned from."""
    scenarios: int
    """How many of the world's are not held out."""
    training: str | None
    """The name of a training split."""


def remember_collection(run: Path, flags: Sequence[str], tasks: str | None) -> None:
    """Flags that may hold a key are not stored."""
    typed = shlex.join(flags)
    if mask(typed) == typed and "extra_body" not in typed and typed.isprintable():
        write_record(run / _COLLECTION, collection := Collection(folder=str(Path.cwd()), flags=[*flags], tasks=tasks))
        remember_given("collection", collection.model_dump_json())


def remember_splits(run: Run, tasks: TaskSet) -> None:
    """It reads every trajectory, so it is done again only when there are new ones."""
    record, trajectories = run.folder / _SPLITS, run.folder / "trajectories.jsonl"
    if record.is_file() and trajectories.is_file() and record.stat().st_mtime_ns > trajectories.stat().st_mtime_ns:
        return
    with suppress(BadInput):  # Splits that overlap are for the commands that learn to refuse.
        uses = uses_in_run(run, tasks)
        untrainable = sorted({t.task_id for t in run.trajectories if uses[t.task_id] != "training"})
        scenarios = {tasks.scenario(task_id) for task_id in tasks.task_ids() if uses[task_id] != "held out"}
        training = min((name for name in splits_of(tasks) if use_of(name) == "training"), default=None)
        write_record(record, Splits(untrainable=untrainable, scenarios=len(scenarios), training=training))


def next_steps(run: Run, findings: Findings, *, anywhere: bool = False) -> list[NextStep]:
    """`findings` are those of this run alone. With `anywhere`, the commands work from any folder."""
    return list(_Adviser(run, findings, anywhere).steps())


class _Adviser:
    def __init__(self, run: Run, findings: Findings, anywhere: bool) -> None:
        self._run, self._findings, self._anywhere = run, findings, anywhere
        self._folder = run.folder.resolve() if anywhere or run.folder.name in ("", "..") else run.folder
        self._settings, self._splits, self._collection = remembered_settings(run), None, None
        with suppress(BadInput, OSError):
            self._splits = read_record(run.folder / _SPLITS, Splits)
        with suppress(BadInput, OSError):
            collection = read_record(run.folder / _COLLECTION, Collection)
            # Pasting someone else's flags would make them the user's own, and so trusted.
            self._collection = collection if was_given("collection", collection.model_dump_json()) else None

    def steps(self) -> Iterator[NextStep]:
        yield from self._read()
        if self._run.header.pool or "labels" in self._run.header.notes:
            return
        if self._settings is None:
            if self._findings.failures and self._run.header.agents:
                text = "Replaying these logs needs their world, their model as --actor, and a --curator. See the cost:"
                yield NextStep(text, [self._command("repair", "--dry-run")])
        elif self._settings.actor.name.startswith(OWN):
            yield NextStep("The actor is a Python object, so go on in its script, with `run.repair`.")
        else:
            yield from self._repair(self._settings)
            yield from self._learn(self._settings)
            yield from self._describe(self._settings)
        yield from self._compare()

    def _read(self) -> Iterator[NextStep]:
        for kind in self._findings.kinds[:1]:
            if self._run.trajectories.get(name := kind.example.trajectory_id):
                yield NextStep("Read a failure of the commonest kind:", [self._command("show", "--id", name)])

    def _repair(self, settings: RunSettings) -> Iterator[NextStep]:
        checks = self._run.checks if settings.engine.kind == PROGRAM else ()  # Other worlds may be repaired earlier on.
        diverging = {check.trajectory_id for check in checks if check.status == "diverges"}
        failures = [failure for failure in self._findings.failures if not failure.attempts]
        if lost := sum(failure.id in diverging for failure in failures):
            yield NextStep(f"See why {counted(lost, 'failure')} did not reproduce:", [self._command("check")])
        waiting = (failure.trajectory() for failure in failures if failure.id not in diverging)
        untried = counted(count := sum(bool(one and one.replayable) for one in waiting), "failure")
        stuck = [failure.id for failures in self._findings.unrepaired.values() for failure in failures][:_SEARCHED]
        has_curator = bool(settings.curator.name) or settings.engine.root == STARTER
        if count and has_curator:
            yield self._playing(settings, f"Repair the {untried} that no system has tried", "repair")
        elif count and (flags := self._actor_as_curator(settings)):
            text = f"Repair {untried}. Here the actor is its own curator, and a stronger model would do better"
            yield self._playing(settings, text, "repair", *flags)
        elif count:
            yield NextStep(f"Repair {untried}: add a chat model as --curator to `{self._command('repair')}`.")
        elif stuck and has_curator and not any(row.search for row in self._run.rows):
            flags = ["--candidates", "4", *(word for name in stuck for word in ("--id", name))]
            yield self._playing(settings, "Try more hints on failures that are still broken", "repair", *flags)

    def _learn(self, settings: RunSettings) -> Iterator[NextStep]:
        proven = [row for row in self._run.rows if is_proven(row) and not row.leak]
        splits, actor = self._splits, settings.actor
        usable = {row.trajectory_id for row in proven if not splits or row.task_id not in splits.untrainable}
        if proven and not usable:
            yield self._held_out()
        if not usable:
            return
        made = f"the proven repairs of {counted(len(usable), 'failure')}"
        made += "" if splits else ", unless their tasks are held out"
        if settings.engine.root != STARTER or actor.url:
            yield self._lessons(settings, made)
        if actor.url:
            command = self._command("dataset", "--out", str(self._folder / "repairs.jsonl"))
            yield NextStep("Or write those repairs as a data set, for fine-tuning:", [command])
        else:
            command = self._command("actor distil", "--out", self._new("distilled"))
            yield NextStep(f"Train the actor on {made}:", [command])

    def _lessons(self, settings: RunSettings, made: str) -> NextStep:
        flags = "--out", str(self._folder / "lessons.json")
        if self._splits and (found := self._splits.scenarios) < FEWEST_SCENARIOS:
            return NextStep(
                f"`{self._command('lessons', *flags)}` would make lines for the prompt from {made}. To test them it "
                f"needs {FEWEST_SCENARIOS} scenarios that are not held out, and the tasks have {found}. Add tasks of "
                f"{counted(FEWEST_SCENARIOS - found, 'more scenario')}, and collect and repair a new run."
            )
        needs = "" if self._splits else f". It needs {FEWEST_SCENARIOS} scenarios that are not held out"
        return self._playing(settings, f"Make and test lines for the prompt from {made}{needs}", "lessons", *flags)

    def _held_out(self) -> NextStep:
        text = "Every proven repair here is on a held-out task, which `curator lessons` and training leave out."
        if not (self._collection and self._splits and self._splits.training):
            return NextStep(f"{text} Collect and repair a run of training tasks.")
        collect = self._collect(self._collection, self._splits.training, self._new(self._splits.training))
        return NextStep(f"{text} Play the training tasks, and report on that run:", [collect])

    def _describe(self, settings: RunSettings) -> Iterator[NextStep]:
        kinds = (kind for kind in self._findings.kinds[:1] if kind.shared and not kind.quotes_check)
        if settings.curator.url and any(kind.id not in self._findings.sentences for kind in kinds):
            yield NextStep("Have the curator put each kind into a sentence:", [self._command("report", "--describe")])

    def _compare(self) -> Iterator[NextStep]:
        if not self._collection:
            return
        if lost := self._findings.quarantined.episodes:
            again = self._collect(self._collection, self._collection.tasks, str(self._folder))
            yield NextStep(f"Mend what quarantined {counted(lost, 'episode')}, and play only those again:", [again])
        new = self._new("new")
        commands = [self._collect(self._collection, self._collection.tasks, new)]
        commands.append(self._command("compare", new, "--fail-if-worse"))
        yield NextStep("Once you have changed the agent, see what was fixed and what got worse:", commands)

    def _playing(self, settings: RunSettings, text: str, name: str, *flags: str) -> NextStep:
        """Only the user can say what the tools touch, so such a command is not one to paste."""
        try:
            Ledger(self._run.folder, settings.engine).require_permission()
        except ReachesOutside:
            return NextStep(f"{text}. {_OUTSIDE} `{self._command(name, *flags)}`.")
        return NextStep(f"{text}:", [self._command(name, *flags)])

    def _actor_as_curator(self, settings: RunSettings) -> list[str]:
        """Empty unless it is served, at an address that the user has given."""
        actor, name = settings.actor, settings.actor.name
        if name == AS_NAMED:
            calls = (step.program.actor for one in self._run.trajectories for step in one.steps if step.program)
            name = next((str(call.request.get("model", "")) for call in calls), "")
        if not name or not actor.url or is_strange(actor.url):
            return []
        has_own_key = self._collection and actor.api_key_env != USUAL_VARIABLE
        key = ["--set", f"curator.api_key_env={actor.api_key_env}"] if has_own_key else []
        return ["--curator", name, "--curator-url", actor.url, *key]

    def _command(self, name: str, *flags: str) -> str:
        return f"curator {name} {shlex.join([_as_argument(str(self._folder)), *flags])}"

    def _collect(self, collection: Collection, tasks: str | None, out: str) -> str:
        moves = self._anywhere or collection.folder != str(Path.cwd())
        flags = [*collection.flags, *(["--tasks", tasks] if tasks else []), "--out"]
        command = f"curator collect {shlex.join([*flags, str(Path(out).resolve()) if moves else out])}"
        return f"(cd {shlex.quote(collection.folder)} && {command})" if moves else command

    def _new(self, ending: str) -> str:
        name = f"{self._folder.name}-{ending.replace(os.sep, '-')}"
        return _as_argument(str(new_folder(self._folder.with_name(name))))


def _as_argument(path: str) -> str:
    return f"./{path}" if path.startswith("-") else path
