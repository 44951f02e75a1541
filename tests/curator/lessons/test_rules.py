"""Lessons in the system prompt: a model's rule, the text to paste, and the harm to tasks that passed."""

import json
import re

import pytest

import curator
from benchmarks.rig import serve_chat
from curator.lessons.rules import rule_in
from tests.curator.lessons.counter import SYSTEM, Counter

pytestmark = pytest.mark.slow
HINT, RULE = "Pay the bill. Then say so.", "When you are asked to settle something, pay it."


class Clerk:
    """With the hint it always pays. With the rule it pays where it should."""

    name = "Clerk"

    def reply(self, request):
        system, task, *later = (message.content for message in request.messages)
        pays = HINT in system + task or (RULE in system and "Settle" in task)
        return curator.Reply("", 5, calls=[curator.Call(name="pay", arguments={})]) if pays and not later else "Done."


@pytest.fixture(scope="module")
def repaired(tmp_path_factory):
    with curator.open_run(folder := tmp_path_factory.mktemp("counter"), actor=Clerk(), world=Counter) as run:
        run.collect("train")
        for failure in run.failures():
            run.replay(failure, curator.Repair(step_id=0, repair_hint=HINT))
    return folder


def test_a_whole_hint_goes_into_the_system_prompt_and_its_harm_is_named(repaired, tmp_path):
    report = curator.learn_lessons(repaired, file := tmp_path / "lessons.json", actor=Clerk(), episodes=1)
    assert (report["paste"], report["place"], json.loads(file.read_text())["place"]) == (HINT, "system", "system")
    harm = report["together"]["on_passing"]
    assert (harm["tasks"], harm["gain"], harm["worse"]) == (1, -1, ["reader"])

    with curator.open_run(tmp_path / "new", actor=Clerk(), world=Counter, settings={"actor.lessons": str(file)}) as run:
        (played,) = run.collect("c1")
    assert played.verdict.passed and played.messages[0].content == f"{SYSTEM}\n\n{report['paste']}"


def test_a_model_writes_a_rule_once_from_the_choosing_scenarios_alone(repaired, tmp_path):
    asked = []

    def write(request):
        asked.append(request["messages"][0]["content"])
        return f"<think>Hm.</think>\n{RULE}"

    with serve_chat(write) as url:
        given = {"actor": Clerk(), "episodes": 1, "curator": curator.load_curator("writer", url)}
        report, again = (curator.learn_lessons(repaired, tmp_path / "lessons.json", **given) for _ in range(2))
    (prompt,) = asked
    assert HINT in prompt and "ledger" not in prompt
    assert {f"c{number}" for number in re.findall(r"bill (\d+)", prompt)} == set(report["choosing"])
    tried = [(lesson["text"], lesson["written_by"], lesson["status"] == "kept") for lesson in report["lessons"]]
    assert tried == [(RULE, "writer", True), (HINT, "", False)] and again["lessons"] == report["lessons"]
    assert (report["paste"], report["together"]["on_passing"]["gain"]) == (RULE, 0)


def test_a_log_is_tried_in_its_own_system_prompt_though_its_curator_has_gone(tmp_path, caplog):
    class Logged(Clerk):
        def reply(self, request):
            return super().reply(request) if request.messages[0].content.startswith("Be terse.") else "Who am I?"

    for number in range(7, 14):
        said = {"system": "Be terse.", "user": f"Settle bill {number}.", "assistant": "Done."}
        messages = [{"role": role, "content": text} for role, text in said.items()]
        (log := tmp_path / f"c{number}.json").write_text(json.dumps({"model": "Clerk", "messages": messages}))
        curator.import_logs(log, tmp_path / "run", world=Counter, task=log.stem)
    repair = json.dumps({"step_id": 0, "repair_hint": HINT})
    with serve_chat(lambda _: repair) as url, curator.open_run(tmp_path / "run", actor=Logged(), world=Counter) as run:
        run.check()
        run.repair(curator.load_curator("gone", url, retry_seconds=0))
    report = curator.learn_lessons(tmp_path / "run", tmp_path / "lessons.json", actor=Logged(), episodes=1)
    assert report["paste"] == HINT and "No rule is tried, since gone did not answer" in caplog.text


@pytest.mark.parametrize(
    ("answer", "tokens"), [('{"step_id": 0}', 9), ("Pay. " * 200, 9), ("<think>", 9), ("Pay the", 10)]
)
def test_an_answer_that_is_cut_off_or_not_plain_is_no_rule(answer, tokens):
    assert rule_in(curator.Proposal(raw=answer, repair=None, tokens=tokens), 10) is None
