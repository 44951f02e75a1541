"""How a reply becomes an action: as a block of code, as native tool calls, or as calls that are written as text."""

import json
from dataclasses import replace
from functools import cache
from typing import Any

from replay.actions.code import cut_after_code, extract_code
from replay.actions.shell import command_in
from replay.actions.text_calls import as_plain_chat, with_calls_read
from replay.actions.thinking import cut_at_stop, strip_thinking
from replay.actions.tool_calls import fields_from, tool_step, with_ids
from replay.protocols import Action, Facts, Outcome, Reply, Request
from replay.records import Step
from replay.settings.prompts import Prompt
from replay.settings.schema import ActorSettings


def as_sent(request: Request, settings: ActorSettings) -> Request:
    """What the model is sent. If it writes its calls as text, the system message lists the tools."""
    # A program that offers no tools has told the model how to act in its own words.
    if settings.action_format != "text" or not request.tools:
        return request
    tools = [json.dumps(tool["function"], ensure_ascii=False) for tool in request.tools]
    return replace(request, messages=as_plain_chat(request.messages, _instructions().render(tools=tools)), tools=())


def begin_step(request: Request, reply: Reply, turn: int, settings: ActorSettings) -> Step:
    """The step that the reply begins. It has no outcome yet."""
    reply = replace(reply, text=cut_at_stop(reply.text, settings.stop))
    if settings.action_format in ("code", "shell"):
        return _code_step(request, reply, settings)
    if settings.action_format == "text":
        reply = with_calls_read(reply, request.tools)
    calls = with_ids(reply.calls, turn, [call.id for message in request.messages for call in message.tool_calls])
    return tool_step(reply.text, calls, written=reply.written, echo=reply.echo, **_usage(reply))


def _code_step(request: Request, reply: Reply, settings: ActorSettings) -> Step:
    """With `shell`, a reply's code is its one command, as in mini-swe-agent."""
    text = cut_after_code(reply.text) if settings.cut_reply else reply.text
    if settings.action_format == "shell":
        code = command_in(strip_thinking(text), request.messages)
    else:
        code = extract_code(text, settings.code_rule)
    return Step(reply=text, code=code, output="", **_usage(reply))


def format_facts(settings: ActorSettings) -> Facts:
    return {"actor.text_calls_prompt": _instructions().hash} if settings.action_format == "text" else {}


def action_of(step: Step) -> Action:
    if step.calls is None:
        return Action(step.code)
    asked = [call.model_copy(update={"id": "", "result": None, "failed": False, "echo": {}}) for call in step.calls]
    return Action(calls=asked, answer=strip_thinking(step.reply))


def with_outcome(step: Step, outcome: Outcome) -> Step:
    if step.calls is None:
        return step.model_copy(update={"output": outcome.output, "wrote": outcome.wrote, "failed": outcome.failed})
    # A step that ended its episode has an output that says so, and no results.
    answers = [{"result": result.text, "failed": result.failed} for result in outcome.results]
    answers += [{"result": outcome.output, "failed": True}] * (len(step.calls) - len(answers))
    calls = [call.model_copy(update=answer) for call, answer in zip(step.calls, answers, strict=True)]
    return step.model_copy(update=fields_from(calls) | {"wrote": outcome.wrote, "followup": list(outcome.followup)})


def _usage(reply: Reply) -> dict[str, Any]:
    return {"tokens": reply.tokens, "prompt_tokens": reply.prompt_tokens, "cached_tokens": reply.cached_tokens}


@cache
def _instructions() -> Prompt:
    return Prompt("prompts/actor/text_calls_v1.txt")
