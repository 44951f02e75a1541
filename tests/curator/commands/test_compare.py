"""`curator compare`, its gate, and `--tasks failed:RUN`."""

import json

import pytest

import curator
from benchmarks.gate import SUITES, Suite, share_failed
from replay.records import Call, Message, Origin, Step, Trajectory, Verdict
from replay.store.jsonl import write_records
from replay.worlds.footprint import Footprint, Input
from replay.worlds.selection import select_tasks
from tests.curator.api.desk import CUSTOMERS, Clerk, Desk

PASSING = {f"t{number}": "+" for number in range(20)}


def tool(name, description=""):
    return {"type": "function", "function": {"name": name, "description": description, "parameters": {}}}


@pytest.fixture
def run(tmp_path):
    """Writes a run. Each task has a sign for each episode: + passed, - failed, ? was quarantined."""

    def write(name, tasks, *, instructions=(), system="Be brief.", header=(), calls=({},), **fields):
        step = Step(reply="", code="", output="", tokens=10, calls=[Call(name="look", arguments=own) for own in calls])
        trajectories = [
            Trajectory(
                **{"id": f"{task}-{number}", "task_id": task, "actor": "A", "tools": [tool("look")]} | fields,
                instruction=dict(instructions).get(task, "Do it."),
                messages=[Message(role="system", content=system), Message(role="user", content="Do it.")],
                steps=[step],
                verdict=None if sign == "?" else Verdict(passed=sign == "+", score=sign == "+"),
                fault="the server is down" if sign == "?" else None,
            )
            for task, signs in tasks.items()
            for number, sign in enumerate(signs)
        ]
        (folder := tmp_path / name).mkdir()
        (folder / "run.json").write_text(json.dumps(dict(header)))
        write_records(folder / "trajectories.jsonl", trajectories)
        return folder

    return write


def failing(count):
    return {task: "-" if number < count else "+" for number, task in enumerate(PASSING)}


def test_tasks_are_paired_and_each_is_in_one_list(run):
    old = run("old", {"a": "--", "b": "++", "c": "+-", "d": "--", "e": "++", "f": "+-", "gone": "++", "lost": "++"})
    new = run("new", {"a": "++", "b": "+-", "c": "--", "d": "+-", "e": "+?", "f": "+-", "added": "--", "lost": "??"})
    result = curator.compare(old, new)
    assert [result[key] for key in ("fixed", "regressed", "still_failing")] == [["a"], ["b", "c"], ["d", "f"]]
    assert result["left_out"] == {"only_a": ["gone"], "only_b": ["added"], "reworded": [], "unjudged": ["lost"]}
    low, high = result["difference"]["interval"]
    assert low < 0 < result["difference"]["tgc"] == pytest.approx(0.5 / 6) and high > 0.5
    assert (result["a"]["tgc"], result["b"]["quarantined"], result["b"]["per_episode"]["tokens"]) == (0.5, 3, 10)


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        (PASSING, PASSING, None),
        (failing(10), PASSING, None),
        (PASSING, failing(4), None),
        (PASSING, failing(5), "clearly worse"),
        (dict.fromkeys(PASSING, "+" * 8), {task: sign * 8 for task, sign in failing(4).items()}, None),
        ({"a": "++++", "b": "++++", "c": "++++", "d": "+---"}, dict.fromkeys("abcd", "----"), "more than 50 points"),
        (PASSING, PASSING | {"t0": "?"}, None),
        (PASSING, PASSING | {"t0": "?", "t1": "?"}, "NEW has no verdict for 2 of 20"),
        (PASSING | {"t0": "?", "t1": "?"}, PASSING, "OLD has no verdict for 2 of 20"),
        (PASSING, dict.fromkeys(PASSING, "?"), "NEW has no verdict for 20 of 20"),
        (PASSING, PASSING | {"t0": "?", "t1": "?", "more": "+" * 50}, "2 of the tasks that the runs share"),
        (PASSING, {"t0": "+", "t1": "+"}, "18 of the 20 tasks that OLD passed"),
        (failing(15), PASSING | {"harder": "-" * 50}, None),
    ],
)
def test_the_gate(run, invoke, old, new, reason):
    folders = run("old", old), run("new", new)
    said = invoke("compare", *folders, "--fail-if-worse", status=4 if reason else 0).stderr
    assert (reason or "The gate passed.") in said
    invoke("compare", *folders, "--markdown", status=3 if set(new.values()) == {"?"} else 0)


def test_tasks_of_one_scenario_are_one_piece_of_evidence(run):
    old, new = (
        {f"{task}_{n}": sign for task, sign in side.items() for n in range(3)} for side in (PASSING, failing(3))
    )
    result = curator.compare(run("old", old), run("new", new))
    assert (len(result["regressed"]), result["scenarios"], result["chance"]["worse"]) == (9, 20, 1 / 8)


def test_a_few_episodes_against_many_are_tested_evenly(run):
    result = curator.compare(run("old", PASSING), run("new", dict.fromkeys(PASSING, "+++-")))
    assert (result["difference"]["tgc"], result["better"]) == (-0.25, None) and "different numbers" in result["notes"][
        0
    ]


@pytest.mark.parametrize("chosen_by", ["OLD", "NEW"])
def test_a_run_of_the_others_failures_shows_no_change_and_passes_no_gate(run, chosen_by):
    folders = [run("whole", failing(10)), run("failures", {f"t{number}": "+" for number in range(10)})]
    result = curator.compare(*(folders if chosen_by == "OLD" else folders[::-1]))
    assert (result["failures_of"], result["better"], len(result["changed"])) == (chosen_by, None, 10)
    (reason,) = result["gate"]["reasons"]
    assert f"failed in {chosen_by}" in reason and "unchanged agent looks better" in result["notes"][0]


def test_a_task_that_was_reworded_is_left_out_unless_all_were(run):
    old, changed = run("old", PASSING), dict.fromkeys(list(PASSING)[:6], "Do more.") | {"t9": " Do\nit."}
    some = curator.compare(old, run("some", failing(6), instructions=changed))
    assert len(some["left_out"]["reworded"]) == 6 and some["gate"]["passed"] and not some["regressed"]
    every = curator.compare(old, run("every", failing(6), instructions=dict.fromkeys(PASSING, "Please do it.")))
    assert len(every["regressed"]) == 6 and "by their ids alone" in every["notes"][0]


def played_with(**facts):
    return {"actors": {"A": {"identity": "i", "facts": facts, "settings": {}}}}


def test_what_differs_is_named_and_stays_text_in_markdown(run, invoke):
    task = "`a`|@team\n# b"
    before = played_with(**{"actor.model": "m", "actor.top_p": 1, "engine.source": "a" * 64})
    after = played_with(**{"actor.model": "n", "actor.top_p": 1, "engine.source": "b" * 64})
    old = run("old", {task: "+"}, header=before, system="Be brief. Be kind.", tools=[tool("look"), tool("pay")])
    tools = [tool("look", "Closely."), tool("ask")]
    new = run("new", {task: "-"}, header=after, system="Be brief. ```Guess.", tools=tools, calls=({}, "{oops"))
    result = json.loads(invoke("compare", old, new, "--json").stdout)
    assert result == json.loads(json.dumps(curator.compare(old, new)))
    assert result["setup"] == {
        "settings": [{"key": "actor.model", "a": "m", "b": "n"}, {"key": "engine.source"}],
        "prompt": ["- Be kind.", "+ ```Guess."],
        "tools": {"added": ["ask"], "removed": ["pay"], "changed": ["look"]},
    }
    page = invoke("compare", old, new, "--markdown", "--fail-if-worse", status=4).stdout
    assert page.startswith("### The gate failed.") and "| malformed calls, in percent | 0.0 | 50.0 |" in page
    assert "- Regressed (1): `` `a`|@team # b ``\n" in page
    assert page.endswith("\n````diff\n- Be kind.\n+ ```Guess.\n````\n")


def test_a_data_file_that_changed_is_named_wherever_the_agent_lay(run):
    folders = run("old", PASSING), run("new", PASSING)
    for folder, home, state in zip(folders, ("/a", "/b"), "12", strict=True):
        states = {"prompt.txt": state, "same.txt": "0"}
        inputs = [Input(path=f"{home}/{name}", aspect="content", state=state) for name, state in states.items()]
        write_records(folder / "footprint.jsonl", [Footprint(start=home, home=home, inputs=inputs)])
    assert curator.compare(*folders)["setup"]["settings"] == [{"key": "the file prompt.txt"}]


def test_a_clock_in_the_prompt_is_no_difference(run):
    old, new = (run(day, PASSING, system=f"It is 2026-03-{day}T10:00:00Z.") for day in ("01", "08"))
    assert curator.compare(old, new)["setup"]["prompt"] == []


def test_a_log_is_paired_by_its_task_and_tells_only_what_it_knows(run):
    origin = Origin(source="log.json", kind="chat", fidelity="exact")
    agents = {"agents": {"A": {"model": "m", "sampling": {"temperature": 0}}}}
    logged = run("old", PASSING | {"unknown": "-"}, header=agents, origin=origin, tools=[], instructions={"t0": "Hi!"})
    played = run(
        "new", failing(1), header=played_with(**{"actor.model": "m", "actor.temperature": 1, "actor.top_k": 0})
    )
    result = curator.compare(logged, played)
    assert result["regressed"] == ["t0"] and not any(result["left_out"].values())
    assert result["setup"]["settings"] == [{"key": "actor.temperature", "a": 0, "b": 1}]
    assert not any(result["setup"]["tools"].values())


def test_runs_that_cannot_be_compared_are_refused(run, invoke, tmp_path):
    old = run("old", PASSING)
    assert "no task in common" in invoke("compare", old, run("new", {"other": "+"}), status=2).stderr
    assert "nothing to compare" in invoke("compare", old, run("empty", {}), "--fail-if-worse", status=2).stderr
    assert "is not a run" in invoke("compare", old, tmp_path / "nowhere", "--fail-if-worse", status=2).stderr


def test_failed_selects_the_tasks_that_failed_in_any_episode(run, caplog):
    folder = run("last week, 2", {"a": "+-", "b": "++", "c": "??", "d": "--", "gone": "-"})
    assert select_tasks(f"failed:{folder}", "abcd", {}, "W") == ["a", "d"] and "such as gone" in caplog.text
    assert select_tasks(f"b, Failed:{run('other', {'d': '-'})}", "abcd", {}, "W") == ["b", "d"]
    for name, cause in (
        (run("fine", PASSING), "no task failed"),
        (folder / "no", "not a run"),
        (folder, "not tasks of"),
    ):
        with pytest.raises(curator.BadInput, match=cause):
            select_tasks(f"failed:{name}", "xy", {}, "W")


@pytest.mark.slow
def test_a_collection_that_was_stopped_passes_no_gate(tmp_path):
    def collect(name, tasks, **settings):
        with curator.open_run(tmp_path / name, actor=Clerk(), world=Desk, settings=settings) as opened:
            return [trajectory.task_id for trajectory in opened.collect(tasks)]

    collect("old", "train")
    assert collect("failures", f"failed:{tmp_path / 'old'}") == CUSTOMERS[:3]
    collect("new", "Di")
    with pytest.raises(curator.Fatal):
        collect("new", "train", token_budget=1)
    assert "not played to its end" in curator.compare(tmp_path / "old", tmp_path / "new")["gate"]["reasons"][0]
    collect("new", "train")
    assert curator.compare(tmp_path / "old", tmp_path / "new")["gate"]["passed"]


@pytest.mark.parametrize("suite", SUITES)
def test_the_gate_fails_few_unchanged_agents(suite):
    assert share_failed(suite, 0, 400) < 0.05


def test_the_gate_catches_a_fall():
    assert share_failed(Suite(4, 4), 15, 100) >= 0.8
