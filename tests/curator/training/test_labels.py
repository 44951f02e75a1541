import json
import shutil
from functools import partial

import pytest
from datasets import load_dataset

from actor_rl.models.files import find_weights
from benchmarks.rig import Raw, serve_chat
from curator.commands.label import label_failures
from curator.repair.proven import NO_BASE, Sieve
from curator.repair.rows import proposal_of
from curator.report.costs import system_costs
from curator.training.label_files import find_labels
from curator.training.rewards import training_seeds
from replay.branching.utility import utility
from replay.errors import BadInput, Spent
from replay.files import bundled
from replay.records import Pair
from replay.store.run import read_run

CONFIG = "configs/starter/label.toml"


@pytest.fixture
def any_job(job):
    """Some of these tasks are the starter kit's validation tasks."""
    return partial(job, include_held_out=True)


def test_examples_helped_twice_and_their_rivals_did_not(labels, tmp_path):
    found = find_labels(str(labels))
    examples, pairs, manifest = found.examples(), found.preferences(), found.manifests[labels]
    assert 0 < len(examples) < manifest.candidates and len(pairs) == manifest.pairs > 0
    assert manifest.scenarios == ["alarms-12", "notes-06", "notes-08"]
    with read_run(labels) as run:

        def replayed(example, repair, purpose):
            def verdict(seed, hint):
                return run.branch(manifest.identity, example.trajectory_id, repair.step_id, seed, hint).verdict

            seeds = training_seeds(purpose, 42)
            return utility([Pair(seed=s, hint=verdict(s, repair.repair_hint), base=verdict(s, None)) for s in seeds])

        for example in examples:
            assert replayed(example, example.repair, "labelling") == example.utility > 0.5
            assert replayed(example, example.repair, "confirmation") == example.confirmed_utility > 0
        assert all(replayed(pair, pair.rejected, "labelling") == pair.rejected_utility <= 1e-9 for pair in pairs)
        assert len({branch.seed for branch in run.branches} - {101, 102, 103}) == 6
    for name, records in (("sft", examples), ("dpo", pairs)):
        assert len(
            load_dataset("json", data_files=str(labels / f"{name}.jsonl"), cache_dir=str(tmp_path))["train"]
        ) == len(records)


async def test_a_teacher_behind_a_server_is_asked_once_for_each_candidate(any_job, tmp_path):
    requests, down = [], True

    def teach(request):
        requests.append(request)
        if down and len(requests) == 1:
            return Raw(500)
        return json.dumps({"step_id": 1, "repair_hint": f"Read every page, all {request['seed'] % 1000 + 1000}."})

    with serve_chat(teach) as url:
        teacher = {"teacher.name": "big", "teacher.url": url, "teacher.retry_seconds": 0}
        made = any_job("label", tmp_path, tasks="alarms-12_1", episodes=2, candidates=2, **teacher)
        manifest, faults = await label_failures(*made)
        assert (manifest.failures, manifest.candidates, len(faults)) == (2, 3, 1) and "HTTP 500" in faults[0]
        down = False
        manifest, faults = await label_failures(*made)
    assert (manifest.teacher, manifest.candidates, faults, len(requests)) == ("big", 4, [], 5)
    assert {request["temperature"] for request in requests} == {1}
    with read_run(tmp_path) as run:
        assert system_costs([run])["Teacher, repair 2"].curator_tokens > 0
        assert all(proposal_of(run, row).proposal.repair == row.repair for row in run.rows)

    (tmp_path / "sft.jsonl").write_text("\n")
    with pytest.raises(BadInput, match=r"not the file that manifest\.json describes"):
        find_labels(str(tmp_path)).examples()


async def test_finished_labels_are_added_to_and_never_shrink(labels, any_job, tmp_path):
    folder = shutil.copytree(labels, tmp_path / "labels")
    before, examples = find_labels(str(labels)).manifests[labels], (labels / "sft.jsonl").read_bytes()
    fewer = {"tasks": before.tasks[0], "episodes": 1, "candidates": 3}
    assert (await label_failures(*any_job("label", folder, **fewer)))[0] == before
    with pytest.raises(BadInput, match=f"has {before.examples} examples .* would leave 0 and 0"):
        await label_failures(*any_job("label", folder, **fewer, meaningful=2.0))
    assert (folder / "sft.jsonl").read_bytes() == examples


def test_show_and_report_read_the_utilities(labels, invoke):
    example = find_labels(str(labels)).examples()[0]
    assert f"{example.utility:+.2f}" in invoke("show", labels, "--id", example.trajectory_id).stdout
    reported = json.loads(invoke("report", labels, "--json").stdout)
    assert set(reported["systems"]) == {f"Teacher, repair {n}" for n in (1, 2, 3)}
    assert any("from labelling" in note for note in reported["notes"])


def test_the_estimate_grows_with_the_seeds(tmp_path, invoke):
    def requests(seeds):
        flags = ["--out", tmp_path, f"--set=seed_count={seeds}", "--dry-run", "--json"]
        return json.loads(invoke("label", bundled(CONFIG), *flags).stdout)["estimate"]["actor"]["requests"]

    assert requests(4) - requests(2) == pytest.approx(2 * (requests(2) - requests(1)), rel=0.05) != 0


async def test_a_limit_and_a_budget_stop_labelling_and_it_goes_on_to_the_same_labels(labels, any_job, tmp_path, invoke):
    whole = find_labels(str(labels)).manifests[labels]
    same = {"tasks": ",".join(whole.tasks), "episodes": 4, "candidates": 3}
    first, _ = await label_failures(*any_job("label", tmp_path, **same, limit=2))
    with read_run(tmp_path) as run:
        assert first.failures == 2 < whole.failures and len(run.trajectories) < 12
        played = len(run.branches)

    flags = [f"--set={key}={value}" for key, value in same.items()] + ["--set=include_held_out=true"]
    guess = json.loads(invoke("label", bundled(CONFIG), "--out", tmp_path, *flags, "--dry-run", "--json").stdout)
    assert guess["count"] > 0 and set(guess["estimate"]) == {"actor"}
    with pytest.raises(Spent):
        await label_failures(*any_job("label", tmp_path, **same, token_budget=1))
    assert find_labels(str(tmp_path)).manifests[tmp_path].examples >= first.examples

    last, _ = await label_failures(*any_job("label", tmp_path, **same))
    assert (last.failures, last.examples, last.pairs) == (whole.failures, whole.examples, whole.pairs)
    with read_run(tmp_path) as run:
        written = sum(step.tokens for branch in [*run.branches][played:] for step in branch.steps)
    assert written / 3 < guess["tokens"] < written * 3


async def test_a_limit_drops_no_earlier_failure_and_labels_without_base_prove_nothing(any_job, tmp_path):
    same = {"episodes": 4, "candidates": 1, "baseline": "failure"}
    first, _ = await label_failures(*any_job("label", tmp_path, tasks="notes-06_1,songs-10_3", **same))
    examples = find_labels(str(tmp_path)).examples()
    more, _ = await label_failures(*any_job("label", tmp_path, tasks="alarms-12_1", limit=first.failures + 1, **same))
    assert more.failures == first.failures + 1 and examples
    assert all(example in find_labels(str(tmp_path)).examples() for example in examples)
    with read_run(tmp_path) as run:
        assert not [*(sieve := Sieve(run, [])).proven()] and sieve.left_out[NO_BASE]


async def test_a_students_failed_repairs_join_the_pairs(labels, any_job, tmp_path):
    folder = shutil.copytree(labels, tmp_path / "labels")
    before, wrong = find_labels(str(labels)).manifests[labels], "Answer with nothing at all."
    with serve_chat(
        lambda request: json.dumps({"step_id": 99 if request["seed"] % 5 == 0 else 2, "repair_hint": wrong})
    ) as url:
        student = {"student.name": "pupil", "student.url": url, "student_candidates": 1}
        same = {"tasks": ",".join(before.tasks), "episodes": 4, "candidates": 3}
        after, _ = await label_failures(*any_job("label", folder, **same, **student))
    assert wrong in {pair.rejected.repair_hint for pair in find_labels(str(folder)).preferences()}
    assert (await label_failures(*any_job("label", folder, **same)))[0] == after, "they stay without the student"


def test_a_training_folder_given_as_a_model_points_to_its_result(tmp_path):
    (tmp_path / "final").mkdir()
    with pytest.raises(BadInput, match=f"{tmp_path}/final: give that"):
        find_weights(str(tmp_path))
