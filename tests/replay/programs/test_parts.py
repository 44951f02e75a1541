import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from replay.importers.bodies import read_request
from replay.programs import recording
from replay.programs.reading import RequestReader
from replay.programs.recording import Exchange
from replay.programs.routes import ROUTES
from replay.programs.upstream import Upstream
from replay.protocols import Response, Wire
from replay.records import Step
from replay.settings.schema import ModelSettings
from tests.model_server import Heard, answer

VALUES = st.recursive(
    st.none() | st.sampled_from(["a", "b", 7]), lambda inner: st.lists(inner, max_size=3), max_leaves=6
)
BODIES = st.dictionaries(st.sampled_from(["messages", "tools", "stop"]), VALUES)


def stored(bodies):
    exchanges = [Exchange("responses", body, number, Response({})) for number, body in enumerate(bodies)]
    steps = recording.store([Step(reply="", code="", output="")] * len(bodies), exchanges, [])
    return [step.model_dump_json() for step in steps]


@given(st.lists(BODIES, max_size=4))
def test_requests_come_back_from_a_record_as_they_were(bodies):
    loaded, _ = recording.load([*map(Step.model_validate_json, stored(bodies))])
    assert json.dumps([exchange.request for exchange in loaded]) == json.dumps(bodies)


def test_a_record_holds_each_message_once():
    bodies = [{"tools": ["a schema"], "input": [f"time {n}", *(f"<{m}>" for m in range(n))]} for n in range(20)]
    text = "".join(stored(bodies))
    assert (text.count("a schema"), text.count("<3>")) == (1, 1)


@pytest.mark.parametrize(
    ("url", "route", "variable"),
    [
        ("https://api.anthropic.com", "messages", "ANTHROPIC_API_KEY"),
        ("https://api.anthropic.com/v1", "embeddings", "ANTHROPIC_API_KEY"),
        ("https://models.example/v1", "messages", "OPENAI_API_KEY"),
    ],
)
def test_a_provider_never_gets_the_others_key(monkeypatch, url, route, variable):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "sk-ant-" + "a" * 30)
    monkeypatch.delenv("ANTHROPIC_BASE_URL", raising=False)
    monkeypatch.setattr("replay.programs.upstream.Connection", lambda settings, base, **_: (settings.api_key_env, base))
    chosen = Upstream(ModelSettings(url=url)).connection(Wire(route, {}))
    assert chosen == (variable, url.removesuffix("/v1") + "/v1")


@pytest.mark.parametrize("route", ROUTES)
def test_a_request_reads_the_same_in_parts_as_whole(route):
    results = {
        "chat/completions": {"role": "tool", "content": "ok"},
        "responses": {"type": "function_call_output", "output": "ok"},
        "messages": {"role": "user"},
    }
    reader, history = RequestReader(), [{"role": "user", "content": "Go."}]
    for said in [("open", {}), "Which?", ("close", {"ticket": 7})]:
        body = {"model": "m", "system": f"At {len(history)}.", "tools": [{"name": "open", "input_schema": {}}]}
        body = ROUTES[route].with_items(body, history)
        response, number = answer(Heard(route, body, {}), said), len(history)
        reply = {"role": "assistant", "content": response.get("content")}
        reply = response["choices"][0]["message"] if "choices" in response else response.get("output", [reply])[0]
        block = {"type": "tool_result", "tool_use_id": f"toolu_{number}", "content": "ok"}
        result = {"content": [block], "tool_call_id": f"call_{number}", "call_id": f"call_{number}"} | results[route]
        history = [*history, reply, {"role": "user", "content": "That."} if isinstance(said, str) else result]
        whole = read_request(body := ROUTES[route].with_items(body, history))
        assert reader.read(ROUTES[route], body) == (whole.messages, whole.tools)
    assert [message.role for message in whole.messages].count("tool") == 2
