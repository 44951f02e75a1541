import json
import shutil

import pytest

import curator

ROUTES = ["chat/completions", "responses", "messages"]


def said(done):
    return " ".join((done.stdout + done.stderr).split())


def actor_calls(desk):
    return [heard for heard in desk.server.heard if "tools" in heard.body]


@pytest.mark.parametrize("route", ROUTES)
def test_a_program_is_repaired_on_its_own_route(desk, route):
    desk.tasks({"route": route})
    desk.collect()
    (failure,) = desk.stored("trajectories")
    assert failure.verdict.reason == "it did ['open', 'close']"
    assert [(step.code, step.output) for step in failure.steps[:2]] == [
        ("open(ticket='')", "ticket T7"),
        ("close(ticket='T7')", "done"),
    ]
    assert [message.content for message in failure.messages] == ["You are the front desk.", "Handle my case."]
    assert len(failure.tools) == 3 and not any(step.saw for step in failure.steps)

    desk.server.heard.clear()
    assert desk.curator.json("check", desk.run)["reproduces"] == 1
    assert desk.server.heard == []

    desk.repair()
    assert desk.outcomes() == [(3, 0)]
    for heard in actor_calls(desk):
        assert (heard.route, heard.body["odd"], heard.headers["x-team"]) == (route, [1], "blue")
        assert heard.called[0] == "open"  # The prefix was not asked again.
        assert ("seed" in heard.body) == (route != "messages") and "temperature" not in heard.body
    hinted = [heard for heard in actor_calls(desk) if desk.hint in heard.text]
    assert any("back office" in heard.text for heard in hinted)
    spoken = ([item for item in heard.history if item.get("role") != "system"] for heard in hinted)
    places = {tuple(n for n, item in enumerate(items) if desk.hint in json.dumps(item)) for items in spoken}
    assert places == {(2 if route == "messages" else 3,)}
    assert desk.hint not in json.dumps([step.model_dump() for b in desk.stored("branches") for step in b.steps])


@pytest.mark.parametrize("route", ROUTES)
def test_a_hint_can_end_the_last_result(desk, route):
    desk.tasks({"route": route})
    desk.collect()
    desk.repair("--set", "actor.hint_place=result", "--set", "seeds=[1]")
    assert desk.outcomes() == [(1, 0)]
    assert all(rf"ticket T7\n\nGuidance: {desk.hint}" in h.text for h in actor_calls(desk) if desk.hint in h.text)


def test_a_server_that_refuses_a_user_after_a_result_gets_the_hint_in_the_result(desk):
    clerk, refusal = desk.server.model, (400, {"error": {"message": "Unexpected role 'user' after role 'tool'"}})
    roles = lambda heard: [item["role"] for item in heard.history[-2:]]  # noqa: E731
    desk.server.model = lambda heard: refusal if roles(heard) == ["tool", "user"] else clerk(heard)
    desk.collect()
    desk.repair()
    assert desk.outcomes() == [(3, 0)]


def test_fresh_ids_and_times_are_mapped_and_the_model_reads_the_recorded_ones(desk):
    desk.tasks({"fresh": True})
    desk.collect()
    checkpoint = actor_calls(desk)[1].history
    desk.server.heard.clear()
    desk.repair()
    assert desk.outcomes() == [(3, 0)]
    assert desk.stored("rows")[0].drift == [0, 1]
    assert desk.stored("checks")[0].status == "drifts"
    firsts = [heard.history[: len(checkpoint)] for heard in actor_calls(desk) if len(heard.called) == 1]
    assert len(firsts) >= 6 and all(first == checkpoint for first in firsts)
    assert {branch.verdict.reason for branch in desk.stored("branches") if not branch.hint} == {
        "it did ['open', 'close']"
    }


def test_a_failure_that_does_not_reproduce_costs_no_curator(desk, monkeypatch):
    desk.tasks({"shows": "STOCK"})
    monkeypatch.setenv("STOCK", ", 5 left")
    desk.collect()
    monkeypatch.setenv("STOCK", ", 4 left")
    desk.server.heard.clear()
    message = said(desk.repair(status=3))
    assert "step 1 no longer reproduces" in message and "5 left" in message and "4 left" in message
    assert desk.server.heard == []
    advice = said(desk.curator("report", desk.run))
    assert "See why 1 failure did not reproduce" in advice and "no system has tried" not in advice
    assert "4 left" in said(desk.curator("replay", desk.run, "--id", "t0", "--step", 2, "--hint", "Go.", status=3))
    monkeypatch.setenv("STOCK", ", 5 left")
    desk.repair()
    assert desk.outcomes() == [(3, 0)]


@pytest.mark.parametrize("user", ["customer", "small"])
def test_side_calls_are_replayed_and_never_hinted(desk, user):
    desk.tasks({"user": user})
    desk.write("""
main()
judging = {"model": "judge", "messages": [{"role": "user", "content": "Well?"}]}
post("chat/completions", judging, os.environ["CURATOR_SIDE_URL"])
""")
    if user == "customer":
        assert "--agent-model" in said(desk.collect(status=2))
    usage = json.loads(desk.collect("--json", *(["--agent-model", "small"] * (user != "small"))).stdout)["usage"]
    assert (usage["actor"]["requests"], usage["side calls"]["requests"]) == (3, 2)
    desk.server.heard.clear()
    desk.curator("replay", desk.run, "--id", "t0", "--step", 0, "--hint", desk.hint)
    assert desk.outcomes() == [(3, 0)]
    side = [heard for heard in desk.server.heard if "tools" not in heard.body]
    assert [heard.history for heard in side] == [[{"role": "user", "content": "Well?"}]] * 6


def test_a_row_says_when_the_program_has_dropped_the_hints_place(desk):
    desk.tasks({"compacts": True})
    desk.collect()
    desk.repair("--set", "seeds=[1]")
    assert desk.stored("rows")[0].hint_lost == 2


def test_a_hint_stays_after_a_message_whose_clock_runs_on(desk):
    desk.write("""
later, done = [], []
while calls := ask("", history := [{"role": "user", "content": f"It is {time.time()}."}, *later]):
    later = [*history[1:], result(calls[0][0], "ticket T7")]
    done.append(calls[0][1])
print(json.dumps({"passed": "note" in done}))
""")
    desk.collect()
    desk.curator("replay", desk.run, "--id", "t0", "--step", 0, "--hint", desk.hint)
    assert desk.outcomes() == [(3, 0)] and desk.stored("rows")[0].hint_lost is None


def test_a_handoff_that_filters_the_history_keeps_the_hint(desk):
    desk.write("first = [{'role': 'user', 'content': 'Hello.'}]; ask('Triage.', [*first]); ask('Billing.', first)\n"
               "print(json.dumps({'passed': False}))")  # fmt: skip
    desk.collect()
    desk.curator("replay", desk.run, "--id", "t0", "--step", 0, "--hint", desk.hint, "--set", "seeds=[1]")
    assert {h.history[0]["content"] for h in actor_calls(desk) if desk.hint in h.text} == {"Triage.", "Billing."}
    assert desk.stored("rows")[0].hint_lost is None


def test_of_sub_agents_that_run_at_once_only_one_is_hinted(desk):
    desk.write("""
import random, threading
both = threading.Barrier(2)
def work(name):
    history = [{"role": "user", "content": f"The case of {name}."}]
    while both.wait() is not None and len(history) < 4:
        time.sleep(random.random() / 100)
        history += [result(call[0], f"ticket T7 of {name}") for call in ask("Work.", history)]
threads = [threading.Thread(target=work, args=(name,)) for name in ("Ann", "Bob")]
[thread.start() for thread in threads], [thread.join() for thread in threads]
print(json.dumps({"passed": False}))
""")
    desk.collect()
    steps = desk.stored("trajectories")[0].steps
    assert sorted(step.output for step in steps[:2]) == ["ticket T7 of Ann", "ticket T7 of Bob"]
    desk.curator("replay", desk.run, "--id", "t0", "--step", 1, "--hint", desk.hint)
    hinted = [heard for heard in actor_calls(desk) if desk.hint in heard.text]
    assert {heard.history[1]["content"].split()[3] for heard in hinted} == {steps[1].output[-3:] + "."}
    assert {len(heard.called) for heard in hinted} == {0, 1}
    assert desk.stored("rows")[0].status == "ok"


def test_a_history_that_is_left_to_the_server_is_filled_in(desk):
    desk.tasks({"route": "responses"})
    desk.write("""
body, names = {"model": "small", "tools": [TOOLS[route]("open")], "input": "Hello."}, []
while (item := (response := post(route, body))["output"][0])["type"] == "function_call":
    names.append(item["name"])
    body |= {"previous_response_id": response["id"], "input": [result(item["call_id"], "ticket T7")]}
print(json.dumps({"passed": "note" in names}))
""")
    desk.collect()
    desk.repair()
    assert desk.outcomes() == [(3, 0)]
    assert not any("previous_response_id" in heard.body for heard in desk.server.heard)


def test_the_actor_and_its_sampling_can_be_chosen(desk):
    desk.collect("--actor", "large", "--set", "actor.temperature=0.6")
    desk.repair("--set", "seeds=[1]")
    assert {(heard.body["model"], heard.body["temperature"]) for heard in actor_calls(desk)} == {("large", 0.6)}


def test_a_server_that_refuses_the_seed_is_asked_without(desk):
    clerk, refusal = desk.server.model, (400, {"error": {"message": "Unknown parameter: 'seed'."}})
    desk.server.model = lambda heard: refusal if "seed" in heard.body else clerk(heard)
    desk.collect()
    assert ["seed" in heard.body for heard in desk.server.heard] == [True, False, False, False]


def test_without_outside_a_program_is_only_collected(desk):
    desk.tasks({}, {}, {})
    desk.write("os.mkdir('busy'); main(); os.rmdir('busy')")
    desk.collect(outside=None)
    desk.server.heard.clear()
    for refused in (desk.repair(status=2), desk.curator("check", desk.run, status=2)):
        assert "--outside separate" in said(refused)
    assert desk.server.heard == []
    desk.repair("--outside", "shared", "--limit", 1)
    assert desk.outcomes() == [(3, 0)]


@pytest.mark.parametrize("file", ["plain_agent.py", "tasks.jsonl", "prompts/rules.md", "lib/tool.js"])
def test_a_changed_program_reuses_nothing(desk, file):
    for name in ("prompts/rules.md", "lib/tool.js", "NOTES.md", "calls.log"):
        (desk.folder / name).parent.mkdir(exist_ok=True)
        (desk.folder / name).write_text("one\n")
    desk.write("open('prompts/rules.md').read(); open('calls.log', 'a').write('.'); main()")
    desk.collect()
    (desk.folder / "NOTES.md").write_text("two\n")
    desk.repair("--set", "seeds=[1]")
    with (desk.folder / file).open("a") as opened:
        opened.write('{"id": "new", "instruction": "Go."}\n')
    for refused in (desk.collect(status=2), desk.repair(status=2)):
        assert ("engine.data" if file == "tasks.jsonl" else file.partition("/")[0]) in said(refused)


@pytest.mark.parametrize("file", ["lib/tool.py", ".prompts/rules.md", "system.md", ".env", "empty.txt", "case7.txt"])
def test_a_change_is_seen_behind_a_link_a_dot_a_config_or_a_task(desk, tmp_path, file):
    (tmp_path / "shared").mkdir()
    (desk.folder / "lib").symlink_to(tmp_path / "shared")
    (desk.folder / "lib" / "again").symlink_to(desk.folder)
    for name in (file, ".editor/state.py"):
        (desk.folder / name).parent.mkdir(exist_ok=True)
        (desk.folder / name).write_text("" if name == "empty.txt" else "one\n")
    (desk.folder / "config.yaml").write_text("prompt: system.md\n")
    desk.tasks({"case": "case7.txt"})
    desk.write("main()  # import lib.again, dotenv; 'config.yaml', '.prompts/rules.md', 'empty.txt'")
    desk.collect()
    (desk.folder / ".editor/state.py").write_text("two\n")
    desk.collect()
    (desk.folder / file).write_text("two\n")
    assert file.partition("/")[0] in said(desk.collect(status=2))


def test_a_runs_command_is_started_only_if_it_was_given_here(desk, tmp_path):
    desk.write("open(os.environ['HOME'] + '/started', 'w'); main()")
    home = {"HOME": str(tmp_path)}
    desk.collect(env=home)
    (tmp_path / "started").unlink()
    theirs = shutil.copytree(desk.folder, tmp_path / "theirs")
    header = desk.run / "run.json"
    header.write_text(header.read_text().replace(f'"{desk.folder}"', f'"{theirs}"'))
    for refused in (desk.repair(status=2, env=home), desk.curator("check", desk.run, status=2, env=home)):
        assert "have not given on this machine" in said(refused)
    assert not (tmp_path / "started").exists()
    desk.repair("--agent", desk.command, "--set", "seeds=[1]", env=home)
    assert desk.outcomes() == [(1, 0)]


def test_the_real_keys_stay_out_of_the_program_and_the_run(desk):
    keys = {"OPENAI_API_KEY": "sk-" + "o" * 30, "ANTHROPIC_API_KEY": "sk-ant-" + "a" * 30, "SPARE": "sk-" + "o" * 30}
    desk.tasks({}, {"route": "messages"})
    desk.write("""
assert not any("o" * 30 in value or "a" * 30 in value for value in os.environ.values())
try:
    post("chat/completions", {"model": "small", "messages": []}, key="another")
except RuntimeError as error:
    assert str(error).startswith("401")
    main()
""")
    desk.collect(env=keys)
    sent = {(h.route, h.headers.get("x-api-key") or h.headers["authorization"]) for h in desk.server.heard}
    assert sent == {("chat/completions", f"Bearer {keys['OPENAI_API_KEY']}"), ("messages", keys["ANTHROPIC_API_KEY"])}
    assert len(desk.server.heard) == 6
    assert not any("sk-" in file.read_text() for file in desk.run.glob("*.json*"))


def test_a_program_is_repaired_from_python(desk):
    desk.tasks({})
    program = {"agent": desk.command, "tasks_file": "tasks.jsonl", "outside": "separate"}
    with curator.open_run(desk.run, actor_url=desk.server.url, **program) as run:
        (failure,) = run.collect("all")
        assert curator.utility(run.replay(failure, curator.Repair(step_id=1, repair_hint=desk.hint))) == 1.25


def test_a_run_notes_that_a_program_does_not_sample(desk):
    desk.write("ask('', [{'role': 'user', 'content': 'Hello.'}], temperature=0); print(json.dumps({'passed': False}))")
    desk.collect()
    desk.curator("replay", desk.run, "--id", "t0", "--step", 0, "--hint", desk.hint, "--set", "seeds=[1]")
    assert "at temperature 0" in (desk.run / "run.json").read_text()
