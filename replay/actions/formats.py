"""How a reply becomes an action: as a block of code, as native tool calls, or as calls that are written as text."""

import json
from dataclasses import replace
from functools import cache
from typing import Any, Protocol

from replay.actions.code import cut_after_code, extract_code
from replay.actions.shell import command_in
from replay.actions.text_calls import as_plain_chat, with_calls_read
from replay.actions.thinking import cut_at_stop, strip_thinking
from replay.actions.tool_calls import tool_step, with_ids
from replay.protocols import Action, Facts, Outcome, Reply, Request
from replay.records import Step
from replay.settings.prompts import Prompt
from replay.settings.schema import ActorSettings


class ActionFormat(Protocol):
    def request(self, request: Request) -> Request:
        """What the model is sent."""

    def step(self, request: Request, reply: Reply, turn: int) -> Step:
        """The step that the reply begins. It has no outcome yet."""


class CodeBlocks:
    def __init__(self, settings: ActorSettings) -> None:
        self._settings = settings

    def request(self, request: Request) -> Request:
        return request

    def step(self, request: Request, reply: Reply, turn: int) -> Step:
        text = cut_at_stop(reply.text, self._settings.stop)
        text = cut_after_code(text) if self._settings.cut_reply else text
        return Step(reply=text, code=extract_code(text, self._settings.code_rule), output="", **_usage(reply))


class NativeCalls:
    """The server, or the chat template, is given the tools."""

    def __init__(self, settings: ActorSettings) -> None:
        self._stop = settings.stop

    def request(self, request: Request) -> Request:
        return request

    def step(self, request: Request, reply: Reply, turn: int) -> Step:
        calls = with_ids(reply.calls, turn, [call.id for message in request.messages for call in message.tool_calls])
        text = cut_at_stop(reply.text, self._stop)
        return tool_step(text, calls, written=reply.written, echo=reply.echo, **_usage(reply))


class TextCalls(NativeCalls):
    """For a model whose chat template knows no tools. The system message lists them."""

    def request(self, request: Request) -> Request:
        if not request.tools:  # A program that offers none has told the model how to act in its own words.
            return request
        tools = [json.dumps(tool["function"], ensure_ascii=False) for tool in request.tools]
        return replace(request, messages=as_plain_chat(request.messages, _instructions().render(tools=tools)), tools=())

    def step(self, request: Request, reply: Reply, turn: int) -> Step:
        said = replace(reply, text=cut_at_stop(reply.text, self._stop))
        return super().step(request, with_calls_read(said, request.tools), turn)


class ShellBlocks(CodeBlocks):
    """As in mini-swe-agent, a reply's code is its one shell command."""

    def step(self, request: Request, reply: Reply, turn: int) -> Step:
        step = super().step(request, reply, turn)
        return step.model_copy(update={"code": command_in(strip_thinking(step.reply), request.messages)})


def action_format(settings: ActorSettings) -> ActionFormat:
    if settings.action_format == "shell":
        return ShellBlocks(settings)
    if settings.action_format == "code":
        return CodeBlocks(settings)
    return TextCalls(settings) if settings.action_format == "text" else NativeCalls(settings)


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
    answered = tool_step(step.reply, calls, wrote=outcome.wrote, followup=outcome.followup)
    return step.model_copy(update={key: getattr(answered, key) for key in answered.model_fields_set})


def _usage(reply: Reply) -> dict[str, Any]:
    return {"tokens": reply.tokens, "prompt_tokens": reply.prompt_tokens, "cached_tokens": reply.cached_tokens}


@cache
def _instructions() -> Prompt:
    return Prompt("prompts/actor/text_calls_v1.txt")
