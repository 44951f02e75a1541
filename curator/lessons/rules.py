"""Has a chat model write one general rule for each kind of failure, from the repairs that mended it."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack

from curator.curators.chat_models import Model
from curator.lessons.candidates import Candidate
from curator.repair.proven import Proven
from curator.repair.repeats import rows_of
from curator.report.failures import gather_failures
from curator.report.kinds import group_failures
from replay.actions.conversation import shorten
from replay.actions.thinking import strip_thinking
from replay.branching.lessons import Lesson
from replay.endpoints.token_budget import Meter
from replay.files import digest
from replay.protocols import Actor, Request
from replay.records import Message, Proposal, Step, StoredProposal, scenario_of
from replay.settings.prompts import Prompt
from replay.store.run import Run, proposal_key

log = logging.getLogger(__name__)

PROMPT = "prompts/curator/rule_v1.txt"
_MOST_CASES, _SHOWN_CHARS, _LONGEST_RULE = 6, 600, 800


def repairs_by_kind(run: Run, repairs: Sequence[Proven]) -> list[list[Proven]]:
    """For each kind of failure, the best of these repairs in each of its scenarios. The commonest kind comes first."""
    best = {proven.trajectory.id: proven for proven in sorted(repairs, key=lambda proven: proven.utility)}
    failures = [failure for failure in gather_failures(rows_of(run), [run]) if failure.id in best]
    kinds = []
    for kind in group_failures(failures):
        members = sorted((best[failure.id] for failure in kind.failures), key=lambda proven: proven.utility)
        by_scenario = {scenario_of(one.trajectory.task_id, one.trajectory.scenario): one for one in members}
        # Failures of no known kind need have nothing in common, so no one rule is asked for them all.
        kinds += [[*by_scenario.values()]] if kind.shared else [[one] for one in by_scenario.values()]
    return sorted(kinds, key=len, reverse=True)


async def write_rules(model: Model, kinds: Sequence[Sequence[Proven]], run: Run, meter: Meter) -> list[Candidate]:
    """The answers are kept in `run`, so that a continued command tries the same rules. Raises `Fault` or `Fatal`."""
    name, settings, rules = model.settings.name, model.settings, []
    system = f"rules of {digest([model.facts(), settings.url])[:16]}"
    async with AsyncExitStack() as stack:
        chat: Actor | None = None
        for repairs in kinds:
            asked = Prompt(PROMPT).render(cases=list(_cases(repairs)))
            if not (stored := run.proposals.get(proposal_key(system, digest(asked)))):
                chat = chat or await stack.enter_async_context(model.open())
                answer = await ask_chat(chat, asked, 0, settings.turn_tokens, meter)
                run.proposals.put(stored := StoredProposal(system=system, trajectory_id=digest(asked), proposal=answer))
            if text := rule_in(stored.proposal, settings.turn_tokens):
                rules.append(Candidate(Lesson(text=text, written_by=name), len(repairs)))
            else:
                log.warning("%s was asked for a rule, and wrote none: %r", name, stored.proposal.raw[:80])
    return rules


def _cases(repairs: Sequence[Proven]) -> Iterator[dict[str, str]]:
    """Nothing that the check said is shown."""

    def shown(steps: Sequence[Step]) -> str:
        return shorten(steps[0].code or strip_thinking(steps[0].reply), _SHOWN_CHARS) if steps else ""

    for proven in sorted(repairs, key=lambda proven: -proven.utility)[:_MOST_CASES]:
        yield {
            "task": shorten(proven.trajectory.instruction, _SHOWN_CHARS),
            "before": shown(proven.trajectory.steps[proven.repair.step_id :]),
            "hint": shorten(proven.repair.repair_hint, _SHOWN_CHARS),
            "after": shown(proven.passing[0].steps if proven.passing else ()),
        }


async def ask_chat(chat: Actor, asked: str, seed: int, max_tokens: int, meter: Meter) -> Proposal:
    async with meter.admit("curator"):
        reply = await chat.reply(Request([Message(role="user", content=asked)], seed, max_tokens))
        if reply is None:
            return Proposal(raw="", repair=None)
        meter.charge("curator", reply.prompt_tokens, reply.tokens, reply.cached_tokens)
    return Proposal(raw=reply.text, repair=None, tokens=reply.tokens, prompt_tokens=reply.prompt_tokens)


def rule_in(answer: Proposal, max_tokens: int) -> str | None:
    """None for an answer that was cut off, or that is not a few plain sentences."""
    text = " ".join(strip_thinking(answer.raw).split())
    is_plain = 0 < len(text) <= _LONGEST_RULE and not text.startswith(("{", "```"))
    return text if is_plain and answer.tokens < max_tokens else None
