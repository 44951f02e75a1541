"""Have a chat model put each of a run's kinds of failure into a sentence."""

import logging

from curator.curators.from_settings import CuratorModel
from curator.lessons.rules import ask_chat
from curator.plan.runs import RunPlan
from curator.repair.repeats import rows_of
from curator.report.findings import Findings
from curator.report.kinds import Kind
from curator.report.page_data import CHECK_LABEL, example_lines
from curator.session.session import Session
from replay.actions.thinking import strip_thinking
from replay.episode import derive_seed
from replay.errors import BadInput
from replay.secrets import mask
from replay.settings.prompts import Prompt
from replay.store.run import Sentence
from replay.store.usage_log import accounted

log = logging.getLogger(__name__)

PROMPT = "prompts/curator/kind_v1.txt"
_MOST_KINDS, _LONGEST = 20, 400


async def describe_kinds(plan: RunPlan, session: Session) -> None:
    """The run keeps the sentences, so a kind is asked about once. The model never sees the check's reason."""
    run, curator = plan.run, plan.curator()
    model = curator.chat if isinstance(curator, CuratorModel) else None
    if model is None:
        raise BadInput(
            f"{curator.settings.name} writes only repairs. Give a chat model as --curator, with --curator-url for a "
            "server."
        )
    findings, name = Findings(rows_of(run), [run]), model.settings.name
    kinds = [kind for kind in findings.kinds if kind.shared and not kind.quotes_check][:_MOST_KINDS]
    described = {key for key, sentence in findings.sentences.items() if sentence.model == name}
    if not (kinds := [kind for kind in kinds if kind.id not in described]):
        return
    meter, advance = session.meter(plan.shared), session.progress.stage("Describing kinds", len(kinds))
    async with accounted(run, meter), model.open() as chat:
        for kind in kinds:
            answer = await ask_chat(chat, _question(kind), derive_seed(kind.id), model.settings.turn_tokens, meter)
            text = " ".join(mask(strip_thinking(answer.raw)).split())
            if 0 < len(text) <= _LONGEST and not text.startswith(("{", "```")):
                run.update(sentences=run.header.sentences | {kind.id: Sentence(name=kind.name, text=text, model=name)})
            else:
                log.warning("%s wrote no sentence for: %s", name, kind.name)
            advance(1)


def _question(kind: Kind) -> str:
    example = [(label, text) for label, text in example_lines(kind) if label != CHECK_LABEL]
    return Prompt(PROMPT).render(name=kind.name, count=len(kind.failures), example=example)
