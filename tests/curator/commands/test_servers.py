"""Hints, keys, secrets and addresses, from the commands to the requests that a server gets."""

import json
from urllib.parse import quote, urlsplit

import pytest

from benchmarks.rig import Raw, completion
from replay.files import bundled

SHOP = f"{bundled('examples/shop.py')}:Shop"
HINT, KEY = "Refund it too.", "k3y/of+the-first-provider"
ONE, TWO = "http://one.invalid/v1", "http://two.invalid/v1"
PROXIES = [spell(f"{kind}_proxy") for kind in ("http", "all", "no") for spell in (str.lower, str.upper)]


class Server:
    """As an actor it looks Ana's order up, and refunds it only after the hint. As a curator it gives that hint."""

    def __init__(self, thinks=False, refuses=lambda request: None):
        self.requests, self.refuses = [], refuses
        self.reasoning = {"reasoning_content": "My plan."} if thinks else {}

    def __call__(self, request):
        self.requests.append(request)
        if refusal := self.refuses(request):
            return refusal
        if "tools" not in request:
            return json.dumps({"step_id": 1, "repair_hint": HINT})
        results = sum(message["role"] == "tool" for message in request["messages"])
        if results > (HINT in json.dumps(request["messages"])):
            return "Done."
        name, arguments = [("find_order", {"customer": "Ana"}), ("refund", {"order": 7})][results]
        call = {"function": {"name": name, "arguments": json.dumps(arguments)}}
        return completion(None, "tool_calls", tool_calls=[call], **self.reasoning)

    def hinted_roles(self):
        return {m["role"] for request in self.requests for m in request["messages"] if HINT in (m["content"] or "")}

    def keys(self, url):
        sent = (own["authorization"] for own in self.requests if urlsplit(own["path"]).netloc == urlsplit(url).netloc)
        return {key.removeprefix("Bearer ") for key in sent}


@pytest.fixture
def serve(listen):
    return lambda **behaviour: listen(Server(**behaviour))


@pytest.fixture
def providers(serve, monkeypatch):
    """One server on loopback stands for every host, as their proxy."""
    server = serve()
    for name in PROXIES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", server.url.removesuffix("/v1"))
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    return server


@pytest.fixture
def collect(invoke):
    flags = ["--world", SHOP, "--tasks", "Ana", "--actor", "m", "--out", "run"]
    return lambda url, *more, **options: invoke("collect", *flags, "--actor-url", url, *more, **options)


@pytest.fixture
def replay(invoke):
    return lambda *more, **options: invoke(
        "replay", "run", "--id", "Ana", "--step", 1, "--hint", HINT, *more, **options
    )


def lines(folder, name):
    return [json.loads(line) for line in (folder / "run" / f"{name}.jsonl").read_text().splitlines()]


def outcomes(folder):
    return {(pair["hint"]["passed"], pair["base"]["passed"]) for row in lines(folder, "rows") for pair in row["pairs"]}


def edit_header(folder, change):
    header = json.loads((folder / "run/run.json").read_text())
    change(header["actors"]["m"])
    (folder / "run/run.json").write_text(json.dumps(header))


def no_user_after_results(status):
    def refuses(request):
        roles = " ".join(message["role"] for message in request["messages"])
        return Raw(status, "Unexpected role 'user' after role 'tool'") if "tool user" in roles else None

    return refuses


@pytest.mark.parametrize(("thinks", "role", "place"), [(True, "tool", "result"), (False, "user", "user")])
def test_a_hint_erases_no_reasoning(serve, collect, replay, tmp_path, thinks, role, place):
    collect((server := serve(thinks=thinks)).url)
    replay()
    assert server.hinted_roles() == {role} and outcomes(tmp_path) == {(True, False)}
    assert {branch.get("hint_place") for branch in lines(tmp_path, "branches")} == {place, None}


@pytest.mark.parametrize("status", [400, 500])
def test_a_hint_that_is_refused_joins_the_result(serve, collect, replay, tmp_path, status):
    collect((server := serve(refuses=no_user_after_results(status))).url)
    replay()
    assert outcomes(tmp_path) == {(True, False)}
    server.requests.clear()
    replay()
    assert not server.requests


def test_another_place_plays_only_the_hints_again(serve, collect, replay, tmp_path):
    collect((server := serve()).url)
    replay()
    server.requests.clear()
    replay("--set", "actor.hint_place=result")
    assert server.hinted_roles() == {"tool"} and all(HINT in json.dumps(request) for request in server.requests)
    server.requests.clear()
    replay("--set", "actor.hint_place=user")
    assert not server.requests


@pytest.mark.parametrize("thinks", [False, True])
def test_older_branches_are_reused_unless_their_hint_erased_reasoning(serve, collect, invoke, tmp_path, thinks):
    collect((server := serve(thinks=thinks)).url)
    repair = ["repair", "run", "--curator", "c", "--curator-url", server.url]
    invoke(*repair)
    older = [{k: v for k, v in branch.items() if k != "hint_place"} for branch in lines(tmp_path, "branches")]
    (tmp_path / "run/branches.jsonl").write_text("\n".join(map(json.dumps, older)))
    server.requests.clear()
    invoke(*repair)
    assert server.hinted_roles() == ({"tool"} if thinks else set())


def test_an_older_identity_with_the_hints_place_and_a_key_continues(serve, collect, replay, tmp_path):
    def as_older(entry):
        entry["facts"] |= {"actor.hint_place": "result", "actor.extra_body": {"api_key": "stored-by-mistake"}}
        entry["settings"]["actor"] |= {"hint_place": "result", "extra_body": {"api_key": "stored-by-mistake"}}

    collect((server := serve()).url)
    edit_header(tmp_path, as_older)
    collect(server.url)
    assert len(server.requests) == 2
    replay()
    assert server.hinted_roles() == {"tool"} and "by-mistake" not in (tmp_path / "run/run.json").read_text()


def test_work_from_another_address_is_played_again_or_refused(serve, collect, replay, caplog):
    first, second, moved = serve(), serve(), serve()
    collect(first.url)
    replay()
    asked = len(first.requests)
    assert first.url in collect(second.url, status=2).stderr and not second.requests
    replay("--actor-url", second.url)
    assert len(second.requests) == asked - 2
    replay("--actor-url", f"{first.url}/")
    assert len(first.requests) == asked
    collect(moved.url, "--set", f"actor.moved_from={first.url}")
    replay()
    assert not moved.requests
    assert "moved_from" in collect(moved.url, "--set", "actor.moved_from=http://127.0.0.1/", status=2).stderr


def test_a_reply_with_no_token_is_quarantined_with_its_cause(serve, collect, tmp_path):
    empty = {"choices": [{"message": {"content": None}, "finish_reason": "stop"}], "usage": {"completion_tokens": 0}}
    collect(serve(refuses=lambda _: Raw(200, json.dumps(empty))).url, status=3)
    (trajectory,) = lines(tmp_path, "trajectories")
    assert trajectory["verdict"] is None and "no token" in trajectory["fault"]


def test_a_key_goes_to_a_second_provider_only_if_it_is_named_for_it(providers, collect, invoke):
    collect(ONE)
    repair = ["repair", "run", "--curator-url", TWO, "--curator"]
    invoke(*repair, "c")
    assert (providers.keys(ONE), providers.keys(TWO)) == ({KEY}, {"none"})
    providers.refuses = lambda request: Raw(401) if KEY not in request["authorization"] else None
    assert "api_key_env=OPENAI_API_KEY" in invoke(*repair, "d", status=2).stderr
    invoke(*repair, "d", "--set", "curator.api_key_env=OPENAI_API_KEY")
    assert KEY in providers.keys(TWO)


def test_a_key_is_the_actors_even_if_the_curator_is_asked_first(providers, collect, invoke, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    collect(ONE)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    invoke("repair", "run", "--curator-url", TWO, "--curator", "c")
    assert KEY in providers.keys(ONE) and providers.keys(TWO) == {"none"}


@pytest.mark.parametrize(("variable", "value"), [("OPENAI_API_KEY", f"sk-proj-{KEY}"), ("OPENAI_BASE_URL", TWO)])
def test_a_key_with_a_known_host_does_not_go_to_the_first_provider(providers, collect, monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    collect(ONE)
    assert providers.keys(ONE) == {"none"}
    collect(ONE, "--set", "actor.api_key_env=OPENAI_API_KEY", "--episodes", "2")
    assert any(KEY in key for key in providers.keys(ONE))


def test_a_local_server_and_a_mistyped_host_take_no_key_from_a_provider(providers, collect, invoke):
    providers.refuses = lambda request: Raw(404) if "two" in request["path"] else None
    collect(TWO, status=1)
    collect(providers.url)
    invoke("repair", "run", "--curator-url", ONE, "--curator", "c")
    assert providers.keys(ONE) == {KEY}


@pytest.mark.parametrize("variable", ["OPENAI_API_KEY", "HOUSE_NUMBER"])
def test_a_strangers_folder_sends_no_key(providers, collect, replay, tmp_path, monkeypatch, variable):
    monkeypatch.setenv(variable, KEY)
    collect(ONE, "--set", f"actor.api_key_env={variable}")
    monkeypatch.setattr("replay.given.cache_folder", lambda: tmp_path / "another machine")
    providers.requests.clear()
    replay()
    assert providers.keys(ONE) == {"none"}
    replay("--actor-url", ONE, "--set", "seeds=[1]")
    assert (KEY in providers.keys(ONE)) == (variable == "OPENAI_API_KEY")
    replay("--set", f"actor.api_key_env={variable}", "--set", "seeds=[2]")
    providers.requests.clear()
    replay("--set", "seeds=[3]")
    assert providers.keys(ONE) == {KEY}


def everything_in(folder):
    return "".join(path.read_text() for path in folder.rglob("*") if path.is_file())


def test_no_secret_is_stored_or_shown_to_a_model(serve, invoke, tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", KEY)
    fails = f"raise OSError('cannot get https://shop.invalid/?t=' + {quote(KEY, safe='')!r})"
    (tmp_path / "leaky.py").write_text(
        bundled("examples/shop.py").read_text().replace("return ORDERS[customer]", fails)
    )
    server, own = serve(), ["--set", "actor.extra_body.api_key=only-in-the-body"]
    actor = ["--actor", "m", "--actor-url", server.url, *own]
    invoke("collect", "--world", "leaky.py:Shop", "--tasks", "Ana", "--out", "run", *actor)
    invoke("repair", "run", "--curator", "c", "--curator-url", server.url, *own)
    invoke("dataset", "run", "--out", "run/data.jsonl")
    stored = everything_in(tmp_path / "run")
    assert outcomes(tmp_path) == {(True, False)} and "?t=[secret]" in (tmp_path / "run/data.jsonl").read_text()
    assert "first-provider" not in stored + json.dumps(server.requests) and "only-in-the-body" not in stored
    assert {request["api_key"] for request in server.requests if "tools" in request} == {"only-in-the-body"}


def test_an_import_masks_secrets_and_says_what_it_reused(invoke, tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", KEY)
    chats = [[{"role": "user", "content": f"Use {KEY}."}, {"role": "assistant", "content": said}] for said in "ab"]
    (tmp_path / "log.jsonl").write_text("\n".join(json.dumps({"model": "m", "messages": chat}) for chat in chats))
    command = ["import", tmp_path / "log.jsonl", "--out", tmp_path / "run", "--json"]
    results = [json.loads(invoke(*command, "--set", "actor.extra_body.api_key=abc").stdout) for _ in range(2)]
    assert [(result["reused"]["trajectories"], len(result["agents"])) for result in results] == [(0, 1), (2, 1)]
    assert "Use [secret]." in (stored := everything_in(tmp_path / "run")) and KEY not in stored
    assert "api_key" not in stored


CALL = '<tool_call>{"name": "refund", "arguments": {"order": 7}}</tool_call>'
GARBLED = Raw(400, json.dumps({"error": {"code": "tool_use_failed", "failed_generation": "refund{7"}}))


def at_second_step(answer):
    def unhinted(request):
        return "tools" in request and HINT not in json.dumps(request)

    def replies(request):
        done = sum(message["role"] == "tool" for message in request["messages"])
        return {1: answer, 2: "Done."}.get(done) if unhinted(request) else None

    return replies


def test_a_hint_that_cures_a_garbled_call_is_proven(serve, collect, replay, tmp_path, caplog):
    collect(serve(refuses=at_second_step(GARBLED)).url)
    (trajectory,) = lines(tmp_path, "trajectories")
    (call,) = trajectory["steps"][1]["calls"]
    assert call["arguments"] == "refund{7" and "malformed" in call["result"] and not trajectory["verdict"]["passed"]
    replay()
    assert outcomes(tmp_path) == {(True, False)} and "parser" not in caplog.text


@pytest.mark.parametrize(
    ("answers", "said"),
    [
        (at_second_step(CALL), "unparsed, as text, in 1 of 2 replies"),
        (at_second_step(completion(None, reasoning=f"So: {CALL}")), "unparsed, as text, in 1 of 2 replies"),
        (lambda _: GARBLED, "parsed none of the model's 3 tool calls"),
        (at_second_step(completion("I will not.", reasoning=f"Or {CALL}?")), None),
    ],
)
def test_the_command_points_to_the_servers_parser(serve, collect, tmp_path, caplog, answers, said):
    done = collect(serve(refuses=answers).url, "--set", "actor.max_turns=3")
    notes = " ".join(json.loads((tmp_path / "run/run.json").read_text()).get("notes", {}).values())
    for text in (done.stderr + caplog.text, notes):
        assert said in " ".join(text.split()) if said else "parser" not in text


def test_the_doctor_tells_a_prompt_cache_from_a_server_that_ignores_seeds(serve, invoke):
    def llama(request):
        return f"{request['seed']} {len(server.requests) if request.get('cache_prompt', True) else ''}"

    def seeds():
        flags = ["--world", SHOP, "--actor", "m", "--actor-url", server.url, "--json"]
        findings = json.loads(invoke("doctor", *flags).stdout)["findings"]
        return next(finding for finding in findings if finding["subject"] == "seeds")

    server = serve(refuses=llama)
    assert "cache_prompt=false" in seeds()["remedy"]
    server.refuses = lambda _: str(len(server.requests))
    assert seeds()["detail"] == "The server ignores seeds"


def test_older_branches_are_played_again_if_their_reasoning_did_not_go_back(serve, collect, invoke, tmp_path):
    server = serve()
    server.reasoning = {"reasoning": "My plan."}
    collect(server.url)
    repair = ["repair", "run", "--curator", "c", "--curator-url", server.url]
    invoke(*repair)
    older = lines(tmp_path, "branches")
    for step in (step for branch in older for step in branch["steps"]):
        step.pop("echo", None)
    (tmp_path / "run/branches.jsonl").write_text("\n".join(map(json.dumps, older)))
    call = {"function": {"name": "refund", "arguments": '{"order": 7}'}}
    inline = completion("<think>My plan.</think>", "tool_calls", tool_calls=[call])
    server.refuses = lambda request: inline if len(request["messages"]) == len(server.requests[0]["messages"]) else None
    for played in (6, 0):  # Only HINT's branches have two steps. New ones are kept, wherever their thinking is.
        server.requests.clear()
        invoke(*repair)
        assert len(server.requests) == played
