"""Thinking and tool calls through chat templates, in this process and on vLLM. The models' choices are scripted."""

from collections import deque
from contextlib import asynccontextmanager

import pytest
import torch

from actor_rl.models.files import find_weights
from actor_rl.models.loader import load_model, load_tokenizer
from actor_rl.samplers import batch_decoder, plain_decoder
from actor_rl.samplers.chat_format import ChatFormat
from actor_rl.samplers.in_process import InProcessSampler
from actor_rl.trainer.token_traces import TokenTrace
from replay.actions.tool_calls import tool_step
from replay.branching.hint_place import place_for
from replay.branching.replayer import branch_start
from replay.episode import Start, play
from replay.errors import BadInput
from replay.protocols import Judgement, Outcome, Request, Result, Task
from replay.records import FAILED, Call, Message, Trajectory
from replay.settings.schema import ActorSettings
from tests.actor_rl.templates import QWEN3, QWEN3_5
from tests.actor_rl.tiny_models import save_tiny
from tests.actor_rl.vllm.test_vllm import sampler_on, vllm
from tests.vllm_server import engine

SCHEMA = {"type": "object", "properties": {"order": {"type": "integer"}}}
REFUND = {"type": "function", "function": {"name": "refund", "parameters": SCHEMA}}
STYLES = {
    "qwen3": (QWEN3, "<think>\n", '<tool_call>{"name":"refund","arguments":{"order":7}}</tool_call>'),
    "qwen3_5": (QWEN3_5, "", "<tool_call><function=refund><parameter=order>\n7\n</parameter></function></tool_call>"),
}


class Recorder:
    """A world in which the user asks a second time, once the actor has answered."""

    def __init__(self):
        self.actions = []

    async def execute(self, action):
        self.actions.append(action)
        if action.calls:
            return Outcome(results=[Result("done")] * len(action.calls))
        return Outcome(followup=[Message(role="user", content="And again.")])

    async def judge(self):
        return Judgement(FAILED)


@pytest.fixture(scope="module", params=STYLES)
def style(request, tmp_path_factory):
    template, opening, call = STYLES[request.param]
    return save_tiny(request.param, tmp_path_factory.mktemp("model"), template), opening, call


@pytest.fixture(params=["in process", "vllm"])
def episode(request, style, monkeypatch):
    """Plays these replies. They are spelled letter by letter, which is not how their text is tokenized."""
    name, script, weights = style[0], deque(), find_weights(style[0])
    tokenizer = load_tokenizer(weights)
    for decoder in (batch_decoder, plain_decoder):
        monkeypatch.setattr(decoder, "sample", lambda *_: (torch.tensor([script.popleft()]), torch.zeros(1)))
    monkeypatch.setattr(engine, "draw", lambda *_: script.popleft())

    @asynccontextmanager
    async def sampler(**chosen):
        if request.param == "vllm":
            with vllm(name) as server:
                async with sampler_on(server, name, **chosen) as served:
                    yield served
        else:
            settings = ActorSettings(device="cpu", **chosen)
            yield InProcessSampler(*load_model(weights, settings), settings)

    async def run(replies, *, cut_off=False, **chosen):
        spelled = [[token for letter in text for token in tokenizer.encode(letter)] for text in replies]
        sampled = [token for ids in spelled for token in (ids if cut_off else [*ids, tokenizer.eos_token_id])]
        script.extend(sampled)
        chosen |= {"max_turns": len(replies), "turn_tokens": len(sampled)}
        tools = [REFUND] * (chosen["action_format"] != "code")
        start = Start("t", 0, Task("t", "", tools=tools), [Message(role="user", content="Refund 7.")])
        world, trace = Recorder(), TokenTrace()
        async with sampler(**chosen) as actor:
            played = await play(world, actor, ActorSettings(**chosen), start, lambda _, reply: trace.add(1, reply))
        return world.actions, played.steps, trace.parts, sampled, tokenizer

    return run


@pytest.mark.parametrize("thinking", [True, False])
async def test_calls_reach_the_world_and_the_trace_is_one_sequence_of_the_sampled_ids(episode, style, thinking):
    _, opening, call = style
    thought = f"{opening}Hm.\n</think>\n\n" * thinking
    actions, _, (trace,), sampled, tokenizer = await episode(
        [thought + call, thought + "Done.", thought + "Done."],
        action_format="tools",
        thinking=thinking,
        keep_thinking=True,
    )
    assert [[(c.name, c.arguments) for c in action.calls] for action in actions] == [[("refund", {"order": 7})], [], []]
    assert actions[1].answer == "Done."
    assert [trace.ids[place] for place in trace.actions] == sampled != tokenizer.encode(tokenizer.decode(sampled))
    text = tokenizer.decode(trace.ids)
    assert text.startswith("<|system|>refund") and "<tool_response>done" in text and text.count("<think>") == 3


@pytest.mark.parametrize("action_format", ["code", "tools"])
async def test_thinking_that_is_cut_off_is_no_action(episode, style, action_format):
    _, opening, call = style
    draft = f"{opening}Try\n```python\nrm()\n```\n" if action_format == "code" else opening + call
    (action,), (step,), *_ = await episode([draft], cut_off=True, action_format=action_format)
    assert not (action.code or action.calls or action.answer) and step.reply.startswith("<think>")


@pytest.mark.parametrize(
    ("opening", "closing"),
    [
        ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
        ("<|channel>thought", "<channel|>"),
        ("[THINK]", "[/THINK]"),
    ],
)
def test_other_marks_of_thinking_become_think_tags(opening, closing):
    tokenizer = load_tokenizer(find_weights("adapters/base"))
    tokenizer.chat_template += f"{{# {opening} #}}"
    form = ChatFormat(tokenizer, None)
    assert form.read("", f"{opening}Hm{closing}Go") == "<think>Hm</think>\n\nGo"
    assert form.read("", f"{opening}Hm") == form.read(opening, "Hm") == "<think>Hm"
    with pytest.raises(BadInput, match="keep_thinking=false"):
        ChatFormat(tokenizer, None, verbatim=True)


@pytest.mark.parametrize("keep_thinking", [True, False])
@pytest.mark.parametrize("thought", ["<think>\nMy plan.\n</think>\n\n", ""])
def test_after_the_template_the_hint_is_the_only_difference(style, thought, keep_thinking):
    settings = ActorSettings(device="cpu", action_format="tools", keep_thinking=keep_thinking)
    sampler = InProcessSampler(*load_model(find_weights(style[0]), settings), settings)
    step = tool_step(thought, [Call(id="c", name="refund", arguments={"order": 7}, result="done")])
    asked = [Message(role="user", content="Refund 7.")]
    failure = Trajectory(id="t", task_id="t", actor="a", messages=asked, steps=[step] * 2, verdict=FAILED)
    place, task = place_for(failure, 1, settings, sampler), Task("t", "", tools=[REFUND])
    starts = (branch_start(failure, lambda _: task, settings, (1, 0, hint), place) for hint in (None, "Go."))
    base, hinted = (sampler.render(Request(start.messages, 0, 1, tools=[REFUND])) for start in starts)
    assert hinted.replace("\n\nGuidance: Go.", "").replace("<|user|>Guidance: Go.<|end|>", "") == base != hinted
