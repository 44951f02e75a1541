"""`curator compare`, and a comparison as text and as Markdown."""

import json
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from curator.cli.options import Json
from curator.cli.terminal import figure_columns, new_table, note, out, print_json, say
from curator.commands.compare import NAMES, compare_runs
from curator.evaluation.actors import Figures
from replay.errors import BadInput
from replay.secrets import mask

Quote = Callable[[str], str]
"""Keeps a user's text, such as a task's id, from being read as markup."""
_LISTED, _LONGEST = 20, 200
_LEFT_OUT = {
    "only_a": "Left out, as only OLD has them",
    "only_b": "Left out, as only NEW has them",
    "reworded": "Left out, as their instruction changed",
    "unjudged": "Left out, as one run has no verdict for them",
}
_PER_EPISODE = {"requests": "steps", "prompt_tokens": "tokens read", "tokens": "tokens written"}
_EPISODES = {"episodes": "episodes", "quarantined": "with no verdict", "repeats": "that repeat another"}


def compare(
    old: Annotated[Path, Argument(metavar="OLD", help="A run of the earlier version.", show_default=False)],
    new: Annotated[Path, Argument(metavar="NEW", help="A run of the changed one.", show_default=False)],
    gate: Annotated[
        bool, Option("--fail-if-worse", help="End with status 4 if NEW is clearly worse, or too much is unjudged.")
    ] = False,
    markdown: Annotated[bool, Option("--markdown", help="Print the result as Markdown, for a pull request.")] = False,
    as_json: Json = False,
) -> None:
    """Pair two runs by task, and show what was fixed, what regressed, and what differs. Nothing is played."""
    if markdown and as_json:
        raise BadInput("give --markdown or --json, not both")
    figures = compare_runs(old, new)
    if as_json:
        print_json(figures)
    elif markdown:
        say("\n\n".join(_markdown(figures, gate=gate)))
    else:
        print_comparison(figures)
    if gate:
        note(_gate_line(figures), "green" if figures["gate"]["passed"] else "red")
        raise Exit(0 if figures["gate"]["passed"] else 4)
    if figures["difference"] is None:
        raise Exit(3)


def print_comparison(figures: Figures) -> None:
    for line in _sides(figures, str):
        say(line)
    say(f"\n{_headline(figures)}", "bold")
    table = new_table("", *figure_columns("OLD", "NEW", "NEW minus OLD"))
    for row in _rows(figures):
        table.add_row(*row)
    out.print(table)
    for line in figures["notes"]:
        say(line, "yellow")
    for line in _task_lines(figures, str):
        say(line)
    say(f"\n{_setup_title(figures)}", "bold")
    for line in (*_setup_lines(figures, str), *_prompt_lines(figures)):
        say(f"  {line}")
    runs = (f"curator show {shlex.quote(figures[side]['run'])}" for side in NAMES)
    say(f"\nRead the episodes with: {' and '.join(runs)}")


def _markdown(figures: Figures, *, gate: bool) -> Iterator[str]:
    yield f"### {_gate_line(figures)}" if gate else "### OLD and NEW, paired by task"
    yield _headline(figures)
    rows = [("", "OLD", "NEW", "NEW minus OLD"), ("---", "---:", "---:", "---:"), *_rows(figures)]
    yield "\n".join(f"| {' | '.join(row)} |" for row in rows)
    yield from (f"> {line}" for line in figures["notes"])
    yield "\n".join(f"- {line}" for line in (*_sides(figures, _code), *_task_lines(figures, _code)))
    yield f"**{_setup_title(figures)}**"
    if lines := list(_setup_lines(figures, _code)):
        yield "\n".join(f"- {line}" for line in lines)
    if diff := "\n".join(_prompt_lines(figures)):
        fence = _fence(diff).ljust(3, "`")
        yield f"{fence}diff\n{diff}\n{fence}"


def _code(text: str) -> str:
    fence = _fence(text)
    return f"{fence} {text} {fence}" if len(fence) > 1 else f"`{text or ' '}`"


def _fence(text: str) -> str:
    return "`" + max(re.findall("`+", text), key=len, default="")


def _gate_line(figures: Figures) -> str:
    reasons = figures["gate"]["reasons"]
    return f"The gate failed. {' '.join(reasons)}" if reasons else "The gate passed."


def _headline(figures: Figures) -> str:
    if figures["difference"] is None:
        return "No task has a verdict in both runs, so they cannot be compared."
    where = f"On {figures['a']['tasks']} task(s) in {figures['scenarios']} scenario(s)"
    change = figures["difference"]["tgc"]
    if figures["failures_of"] and not figures["better"]:
        rates = f"OLD passes {figures['a']['tgc']:.0%} and NEW {figures['b']['tgc']:.0%}"
        return f"{where}, {rates}. That does not show which is better."
    if abs(change) < 1e-9:
        return f"{where}, NEW passes as often as OLD."
    word, move = ("better", "gain") if change > 0 else ("worse", "fall")
    chance = figures["chance"][word]
    often = f"{chance:.1%}" if chance >= 0.001 else "under 0.1%"
    verdict = f"clearly {word}" if figures["better"] else f"not clearly {word}"
    return f"{where}, NEW is {verdict}: an unchanged agent shows such a {move} {often} of the time."


def _sides(figures: Figures, quote: Quote) -> Iterator[str]:
    for key, name in NAMES.items():
        side = figures[key]
        yield f"{name}: {quote(_short(side['run']))}, played by {quote(_short(side['actor']))}"
        if side["fault"]:
            yield f"{name}'s first fault: {quote(_short(side['fault']))}"


def _rows(figures: Figures) -> Iterator[tuple[str, str, str, str]]:
    a, b = figures["a"], figures["b"]
    if figures["difference"]:
        yield _rate_row("passed, in percent [95% interval]", figures)
        for tier, own in figures["by_difficulty"].items() if len(figures["by_difficulty"]) > 1 else ():
            yield _rate_row(f"at difficulty {tier}", own)
        for key, title in _PER_EPISODE.items():
            old, new = a["per_episode"][key], b["per_episode"][key]
            if old and new:  # Many logs do not count tokens.
                yield f"{title} per episode", f"{old:,.1f}", f"{new:,.1f}", f"{new / old - 1:+.0%}"
    shares = [side["malformed_share"] for side in (a, b)]
    if shares != [None, None]:
        before, after = ("no calls" if share is None else f"{100 * share:.1f}" for share in shares)
        yield "malformed calls, in percent", before, after, ""
    for key, title in _EPISODES.items():
        yield title, f"{a[key]:,}", f"{b[key]:,}", ""


def _rate_row(title: str, figures: Figures) -> tuple[str, str, str, str]:
    change, interval = figures["difference"]["tgc"], figures["difference"]["interval"]
    return title, f"{100 * figures['a']['tgc']:.1f}", f"{100 * figures['b']['tgc']:.1f}", points(change, interval)


def points(change: float, interval: Sequence[float] | None) -> str:
    """Where nothing changed, the interval has no width. It is left out, since that is no certainty."""
    low, high = interval or (0, 0)
    return f"{100 * change:+z.1f}" + (f" [{100 * low:+.1f}, {100 * high:+.1f}]" if low < high else "")


def _task_lines(figures: Figures, quote: Quote) -> Iterator[str]:
    counts = {
        own["task_id"]: f" ({own['a']}/{own.get('a_episodes', own['episodes'])} to {own['b']}/{own['episodes']})"
        for own in figures["changed"]
        if own["episodes"] > 1 or "a_episodes" in own
    }
    groups = {"Regressed": figures["regressed"], "Fixed": figures["fixed"], "Still failing": figures["still_failing"]}
    for title, task_ids in (groups | {title: figures["left_out"][key] for key, title in _LEFT_OUT.items()}).items():
        if task_ids:
            names = [quote(_short(task_id)) + counts.get(task_id, "") for task_id in task_ids]
            yield f"{title} ({len(task_ids)}): {', '.join(_some(names))}"


def _setup_title(figures: Figures) -> str:
    setup = figures["setup"]
    differs = setup["settings"] or setup["prompt"] or any(setup["tools"].values())
    return "What differs" if differs else "The runs record no difference in their set-ups."


def _setup_lines(figures: Figures, quote: Quote) -> Iterator[str]:
    for own in figures["setup"]["settings"]:
        values = [quote(_short(json.dumps(own[side], ensure_ascii=False))) for side in NAMES if side in own]
        yield f"{quote(_short(own['key']))}: {' to '.join(values) or 'changed'}"
    for what, names in figures["setup"]["tools"].items():
        if names:
            yield f"Tools {what}: {', '.join(_some([quote(_short(name)) for name in names]))}"
    if figures["setup"]["prompt"]:
        yield "The prompt:"


def _prompt_lines(figures: Figures) -> list[str]:
    return _some([_short(line) for line in figures["setup"]["prompt"]])


def _some(items: Sequence[str]) -> list[str]:
    return [*items[:_LISTED], f"and {len(items) - _LISTED} more"] if len(items) > _LISTED else list(items)


def _short(text: str) -> str:
    """On one line. Secrets are masked first, since half of one would not be recognised."""
    line = " ".join(mask(text).split())
    return line if len(line) <= _LONGEST else f"{line[:_LONGEST]}…"
