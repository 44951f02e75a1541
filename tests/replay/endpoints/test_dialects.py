"""Servers as they really are."""

import json
import random
from contextlib import asynccontextmanager

import pytest

from benchmarks.rig import Raw, completion, serve_chat
from replay.branching.scheduling import together
from replay.endpoints.client import Endpoint
from replay.endpoints.token_budget import Meter
from replay.errors import Fatal, Fault
from replay.protocols import Request
from replay.records import FAILED, Branch, Message
from replay.settings.schema import ModelSettings
from replay.store.run import write_run
from replay.store.usage_log import observed

REQUEST = Request([Message(role="user", content="Please stop: the seed's temperature is unknown.")], 7, 32)
REFUSALS = {
    "a sentence": lambda field, _: Raw(400, json.dumps({"error": {"message": f"Unsupported parameter: '{field}'."}})),
    "a list": lambda field, _: Raw(
        400, json.dumps([{"error": {"message": f'Unknown name "{field}": Cannot find it'}}])
    ),
    "an echo": lambda field, request: Raw(
        422, json.dumps({"detail": [{"type": "extra_forbidden", "loc": ["body", field], "input": request}]})
    ),
}


@asynccontextmanager
async def endpoint(answer, **chosen):
    seen = []
    with serve_chat(lambda request: seen.append(request) or answer(request)) as url:
        settings = ModelSettings(url=url, **{"name": "m", "retry_seconds": 0} | chosen)
        client = Endpoint(settings)
        yield client, seen, settings
        await client.close()


@pytest.mark.parametrize("refuse", REFUSALS.values(), ids=REFUSALS)
@pytest.mark.parametrize(
    "fields", [["stop"], ["seed"], ["temperature", "max_tokens"], ["max_tokens", "max_completion_tokens"]]
)
async def test_only_a_refused_field_is_dropped_and_for_good(refuse, fields):
    def answer(request):
        return next((refuse(field, request) for field in fields if field in request), "Hi")

    async with endpoint(answer, stop=["END"]) as (client, seen, _):
        assert {reply.text for reply in await together(client.reply(REQUEST) for _ in range(3))} == {"Hi"}
        seen.clear()
        await client.reply(REQUEST)
    limit = "max_completion_tokens" if "max_tokens" in fields else "max_tokens"
    assert [set(request) - {"path", "authorization", "model", "messages"} for request in seen] == [
        {"stop", "seed", "temperature", limit} - set(fields)
    ]


async def test_the_users_own_fields_pass_through_and_are_never_dropped():
    extra = {"chat_template_kwargs": {"effort": "low"}, "seed": 1, "temperature": ""}
    async with endpoint(lambda request: REFUSALS["a sentence"]("seed", request), thinking=True, extra_body=extra) as (
        client,
        seen,
        _,
    ):
        with pytest.raises(Fatal, match="Unsupported parameter: 'seed'"):
            await client.reply(REQUEST)
    assert [request["chat_template_kwargs"] for request in seen] == [{"enable_thinking": True, "effort": "low"}]
    assert "temperature" not in seen[0]


async def test_a_limit_on_the_length_of_a_turn_is_learnt_once():
    too_many = Raw(400, '{"error": "max_tokens is too large. This model supports at most 1000 completion tokens"}')
    async with endpoint(lambda request: too_many if request["max_tokens"] > 1000 else "Hi") as (client, seen, _):
        for _ in range(2):
            await client.reply(Request(REQUEST.messages, 7, 3000))
    assert [request["max_tokens"] for request in seen] == [3000, 1500, 750, 750]


@pytest.mark.parametrize(
    ("status", "error", "full"),
    [
        (400, {"code": "context_length_exceeded", "message": "Too much."}, True),
        (400, {"type": "exceed_context_size_error"}, True),
        (400, "prompt is too long: 9 tokens > 8 maximum", True),
        (400, "The input token count (9) exceeds the maximum number of tokens allowed (8)", True),
        (400, "This model's maximum prompt length is 8", True),
        (422, "`inputs` tokens + `max_new_tokens` must be <= 8", True),
        (500, "The input (9 tokens) is longer than the model's context length (8 tokens).", True),
        (200, {"message": "This endpoint's maximum context length is 8 tokens."}, True),
        (413, "Request too large for model m on tokens per minute (TPM)", False),
        (429, "Too many tokens, please wait.", False),
        (500, "Context size has been exceeded.", False),
        (422, [{"msg": "Field required", "input": {"content": "What is a context window?"}}], False),
    ],
)
async def test_a_full_context_is_told_from_a_fault(status, error, full):
    async with endpoint(lambda _: Raw(status, json.dumps({"error": error}))) as (client, _, _):
        if full:
            assert await client.reply(REQUEST) is None
        else:
            with pytest.raises((Fault, Fatal)):
                await client.reply(REQUEST)


async def test_reasoning_in_every_shape_is_thinking_and_is_counted():
    usage = {
        "prompt_tokens": 5,
        "completion_tokens": 1,
        "total_tokens": 45,
        "completion_tokens_details": {"reasoning_tokens": 39},
    }
    answers = [
        completion("Go", reasoning="Hm"),
        completion(
            [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]}, {"type": "text", "text": "Go"}]
        ),
        Raw(200, json.dumps({"choices": [{"message": {"content": None}, "finish_reason": "stop"}], "usage": usage})),
        Raw(200, json.dumps({"choices": [{"message": {"content": "A reply of 21 letters"}}]})),
    ]
    async with endpoint(lambda _: answers.pop(0)) as (client, _, _):
        replies = [await client.reply(REQUEST) for _ in range(4)]
    assert [reply.text for reply in replies[:3]] == ["<think>Hm</think>\n\nGo"] * 2 + [""]
    assert [(reply.tokens, reply.prompt_tokens) for reply in replies[2:]] == [(40, 5), (6, 13)]


@pytest.mark.parametrize(
    ("answer", "note"),
    [
        (lambda request: str(request["seed"]), None),
        (lambda _: str(random.SystemRandom().random()), "ignores seeds, or does not repeat"),
        (lambda _: "Always this.", "the same replies under every seed"),
        (lambda request: REFUSALS["a sentence"]("seed", request) if "seed" in request else "Hi", "refuses the field"),
    ],
)
async def test_the_run_says_when_a_server_ignores_seeds(answer, note, tmp_path):
    with write_run(tmp_path) as run:
        async with endpoint(answer) as (client, _, settings), observed(run, client, settings, Meter()) as actor:
            for seed in range(5):
                await actor.reply(Request(REQUEST.messages, seed, 32))
            run.branches.put(
                Branch(steps=[], verdict=None, trajectory_id="t", identity="i", step_id=0, seed=0, hint=None)
            )
        assert [note in text for text in run.header.notes.values()] == [True] * bool(note)


@pytest.mark.parametrize(
    ("status", "error"),
    [
        (500, "Too many tokens, please wait before trying again."),
        (400, "ThrottlingException: Too many tokens"),
        (200, {"code": 429, "message": "Provider returned error", "metadata": {"raw": "Too many tokens"}}),
    ],
)
async def test_throttling_is_waited_out_and_never_taken_for_a_full_context(status, error):
    answers = [Raw(status, json.dumps({"error": error})), "Hi"]
    async with endpoint(lambda _: answers.pop(0), retry_seconds=0.01) as (client, _, _):
        reply = await client.reply(REQUEST)
    assert reply and reply.text == "Hi"


@pytest.mark.parametrize(("temperature", "url"), [(0, ""), (0, "http://127.0.0.1/v1"), (0.6, "")])
async def test_the_run_says_when_its_actor_does_not_sample(temperature, url, tmp_path):
    settings = ModelSettings(name="m", url=url, temperature=temperature)
    with write_run(tmp_path) as run:
        async with observed(run, object(), settings, Meter()):
            run.branches.put(
                Branch(steps=[], verdict=FAILED, trajectory_id="t", identity="i", step_id=0, seed=0, hint=None)
            )
        notes = ["repeat one branch" in text and "not fresh" in text for text in run.header.notes.values()]
    assert notes == [True] * (temperature == 0)
