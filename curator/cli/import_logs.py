"""`curator import`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from curator.cli.options import Json, flag, takes
from curator.cli.report import page_kept_fresh
from curator.cli.terminal import note, print_json, say
from curator.commands.imports import import_into_run, next_commands
from curator.plan.choices import Choices
from replay.errors import BadInput
from replay.importers.batch import Imported
from replay.store.run import read_run

_FIDELITIES = ("exact", "approximate", "not replayable")
_VERDICTS = ("failed", "passed", "unjudged")
_SHOWN_SETTINGS = ("temperature", "top_p", "stop", "turn_tokens", "max_turns", "action_format")
_CODE_SETTINGS = ("code_rule", "output_template")


@takes(
    "swe_tasks",
    "overrides",
    "config",
    actor=flag("actor.name", "NAME", "The model, for logs that do not name it."),
    world=flag("engine.world", "WORLD", "The world that they replay in. The run remembers it.", str, "--world"),
)
def import_logs(
    chosen: Choices,
    paths: Annotated[list[Path], Argument(metavar="PATH…", help="Logs, or folders that hold them.")],
    out: Annotated[Path, Option(metavar="RUN", help="The run folder. Importing again adds only what is new.")],
    task: Annotated[str | None, Option(metavar="ID", help="The task, for logs that do not name it.")] = None,
    as_json: Json = False,
) -> None:
    """Bring episodes that were played elsewhere. It needs no task data and no model."""
    with page_kept_fresh(out):
        result = import_into_run(chosen, paths, out, task)
    for skipped in result.skipped:
        note(f"skipped: {skipped.message}", "yellow")
    dropped = sorted(result.dropped_fields)
    if dropped:
        remedy = "Give one that the model needs with --set actor.extra_body.NAME=VALUE."
        note(f"dropped from extra_body, as not about sampling: {', '.join(dropped)}. {remedy}", "yellow")
    if not result.added + result.known:
        raise BadInput(
            f"there is no episode in {', '.join(map(str, paths))}. docs/reference/log-formats.md lists the formats. "
            "For another, import the agent's OpenTelemetry trace, or run it as a program with `collect --agent`."
        )
    with read_run(out) as run:
        agents = {name: run.header.agents[name].settings for name in result.agents}
        advice = "\n      ".join(next_commands(run))
    if as_json:
        counts = {key.replace(" ", "_"): (result.fidelity + result.verdicts)[key] for key in (*_FIDELITIES, *_VERDICTS)}
        left = [
            {
                "path": str(s.path).encode(errors="replace").decode(),
                "reason": s.message.encode(errors="replace").decode(),
            }
            for s in result.skipped
        ]
        fields = {"run": str(out), "added": result.added, "known": result.known, **counts}
        fields["reused"] = {"trajectories": result.reused}
        print_json(fields | {"reasons": result.reasons, "agents": agents, "skipped": left, "dropped_fields": dropped})
        return
    _print_counts(result, out)
    for name, settings in agents.items():
        keys = _SHOWN_SETTINGS if "action_format" in settings else (*_SHOWN_SETTINGS, *_CODE_SETTINGS)
        shown = ", ".join(f"{key} {settings[key]!r}" for key in keys if key in settings)
        say(f"Agent {name}, {result.agents[name]} trajectories: {shown}")
    say(f"Next: {advice}", "dim")


def _print_counts(result: Imported, out: Path) -> None:
    known = f"{result.known} repeated or already there"
    say(f"{out}: {result.added} trajectories added, {known}, {len(result.skipped)} skipped.", "bold")
    for counts, keys in ((result.verdicts, _VERDICTS), (result.fidelity, _FIDELITIES)):
        say(", ".join(f"{counts[key]} {key}" for key in keys))
    for reason, count in result.reasons.most_common():
        say(f"{count:6} {reason}")
