"""The real package's tasks and checker. The actor replays each task's reference calls, or spoils them."""

import ast
import json

import pytest

import curator
from curator import Call, Repair, Reply
from replay.progress import Progress
from replay.settings.engines import EngineSettings
from replay.worlds.bfcl.tasks import BfclTasks

pytestmark = pytest.mark.slow
SOME = ["multi_turn_base_100", "multi_turn_long_context_100", "multi_turn_miss_func_100", "multi_turn_miss_param_100"]


@pytest.fixture(scope="module")
def bfcl():
    return BfclTasks(EngineSettings(world="bfcl"))


def as_call(text):
    node = ast.parse(text, mode="eval").body
    return Call(name=node.func.id, arguments={own.arg: ast.literal_eval(own.value) for own in node.keywords})


class Solver:
    """It leaves out the calls of turn `skipped` unless it has a hint, and makes the calls `extra` first."""

    def __init__(self, bfcl, task_id, skipped=None, extra=()):
        self.truth, self.skipped, self.extra = bfcl.for_worker(task_id)["ground_truth"], skipped, extra
        self.offered = {}

    def reply(self, request):
        hinted = any("Guidance:" in message.content for message in request.messages)
        turn = sum(m.role == "assistant" and not m.tool_calls for m in request.messages)
        self.offered[turn] = {tool["function"]["name"] for tool in request.tools}
        if request.messages[-1].role == "tool" or (turn == self.skipped and not hinted):
            return "Done."
        return Reply("", 1, calls=[*(self.extra if turn == 0 else ()), *map(as_call, self.truth[turn])])


def collect(folder, actor, task_id):
    with curator.open_run(folder, world="bfcl", actor=actor) as run:
        return run.collect(task_id)[0]


def test_the_variants_of_a_task_stay_in_one_split(bfcl):
    splits = {name: bfcl.select(name) for name in ("train", "validation", "dev")}
    assert [len(ids) for ids in splits.values()] == [480, 160, 160] and len(bfcl.select("all")) == 800
    scenarios = [set(map(bfcl.scenario, ids)) for ids in splits.values()]
    assert len(set.union(*scenarios)) == sum(map(len, scenarios)) == 200


def test_every_schema_has_json_types(bfcl):
    def types(schema):
        inner = [*schema.get("properties", {}).values(), *filter(None, [schema.get("items")])]
        return {schema["type"], *(kind for own in inner for kind in types(own))}

    tools = (tool for name in bfcl.select("base") for tool in bfcl.task(name).tools)
    found = {kind for tool in tools for kind in types(tool["function"]["parameters"])}
    assert found == {"object", "array", "string", "number", "integer", "boolean"}


@pytest.mark.parametrize("task_id", SOME)
def test_the_reference_calls_pass(tmp_path, bfcl, task_id):
    assert collect(tmp_path, Solver(bfcl, task_id), task_id).verdict.passed


def test_a_tool_is_held_back_until_its_turn(tmp_path, bfcl):
    collect(tmp_path, actor := Solver(bfcl, SOME[2]), SOME[2])
    assert actor.offered[1] - actor.offered[0] == {"get_stock_info"}


def test_the_score_is_the_share_of_turns_before_the_wrong_one_and_a_hint_repairs_it(tmp_path, bfcl):
    with curator.open_run(tmp_path, world="bfcl", actor=Solver(bfcl, SOME[0], skipped=1)) as run:
        (failure,) = run.collect(SOME[0])
        row = run.replay(failure, Repair(step_id=2, repair_hint="Do it."))
    assert (failure.verdict.score, failure.scenario) == (0.5, "multi_turn_100")
    assert [(pair.hint.passed, pair.base.score) for pair in row.pairs] == [(True, 0.5)] * 3


async def test_no_text_of_the_models_runs_as_python_here_or_in_an_export(tmp_path, bfcl):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    extra = [
        Call(name=f"{code}.write", arguments={}),
        Call(name="get_watchlist", arguments={f"a={code},b": 1}),
        Call(name="get_watchlist", arguments=code),
    ]
    played = collect(tmp_path / "run", Solver(bfcl, SOME[0], extra=extra), SOME[0])
    assert played.verdict.passed and [own.failed for own in played.steps[0].calls][:3] == [True] * 3
    await bfcl.export([[played]], tmp_path, "out", Progress())
    (file,) = tmp_path.glob("out-1/result/*/multi_turn/BFCL_v4_multi_turn_base_result.json")
    assert "open(" not in json.dumps(json.loads(file.read_text())["result"]) and not (tmp_path / "ran").exists()


async def test_an_export_imports_with_the_same_verdicts(tmp_path, bfcl):
    played = [
        collect(tmp_path / name, Solver(bfcl, name, skipped), name)
        for name, skipped in zip(SOME, [None, 1], strict=False)
    ]
    await bfcl.export([played], tmp_path, "out", Progress())
    curator.import_logs(tmp_path / "out-1", tmp_path / "again")
    with curator.open_run(tmp_path / "again") as run:
        assert [(check.status, check.verdict) for check in run.check()] == [("reproduces", t.verdict) for t in played]


def step(content, decoded, *results):
    log = {"role": "handler_log", "content": "", "model_response_decoded": decoded}
    return [{"role": "assistant", "content": content}, log, *({"role": "tool", "content": text} for text in results)]


def test_a_prompted_models_log_and_a_server_error(tmp_path, bfcl):
    truth, asked = (bfcl.for_worker(SOME[0])[key] for key in ("ground_truth", "question"))
    turns = [
        {
            "begin_of_turn_query": question,
            "step_0": step(f"[{', '.join(calls)}]", calls, *["?"] * len(calls)),
            "step_1": step("Done.", []),
        }
        for question, calls in zip(asked, truth, strict=True)
    ]
    lines = [
        {"id": SOME[0], "result": [], "inference_log": [[{"role": "state_info"}], *turns]},
        {"id": "multi_turn_base_1", "result": "Error during inference: 500"},
    ]
    (folder := tmp_path / "result" / "org_model" / "multi_turn").mkdir(parents=True)
    (folder / "BFCL_v4_multi_turn_base_result.json").write_text("\n".join(map(json.dumps, lines)))
    curator.import_logs(tmp_path / "result", tmp_path / "run")
    assert json.loads((tmp_path / "run/run.json").read_text())["agents"]["org/model"]["settings"]["max_turns"] == 200
    with curator.open_run(tmp_path / "run") as run:
        run.check()
        found = {t.task_id: (t.actor, t.verdict and t.verdict.passed) for t in run.trajectories()}
    assert found == {SOME[0]: ("org/model", True), "multi_turn_base_1": ("org/model", None)}


def test_a_call_that_now_gives_an_error_diverges_and_a_bare_result_is_filled_in(tmp_path, bfcl):
    truth, asked = (bfcl.for_worker(SOME[0])[key] for key in ("ground_truth", "question"))
    turn = {"begin_of_turn_query": asked[0], "step_0": step("", ["cd(folder='nowhere')"], "None")}
    bare = [[f"[{', '.join(calls)}]", "Done."] for calls in truth]
    lines = [{"id": SOME[0], "result": [], "inference_log": [turn]}, {"id": SOME[0], "result": bare}]
    (tmp_path / "result.json").write_text("\n".join(map(json.dumps, lines)))
    curator.import_logs(tmp_path / "result.json", tmp_path / "run")
    with curator.open_run(tmp_path / "run") as run:
        assert sorted(check.status for check in run.check()) == ["diverges", "reproduces"]
        unjudged, filled = sorted(run.trajectories(), key=lambda trajectory: len(trajectory.steps))
    assert unjudged.verdict is None and filled.verdict.passed
    assert filled.steps[1].followup[0].content == asked[1][0]["content"]
