"""A command and its Python function send the same requests and write the same files."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import curator
from benchmarks.rig import completion, serve_chat, sloppy_solver
from curator.cli.main import app

pytestmark = pytest.mark.slow
SHOP = Path(__file__).parents[3] / "examples/shop.py"
MORE_CUSTOMERS = """
ORDERS.update({f"C{n}": n for n in range(11, 19)})

class Mall(Shop):
    @staticmethod
    def tasks():
        return [{"id": name, "instruction": f"Refund {name}'s order.", "order": ORDERS[name]} for name in ORDERS]
"""
PROMPTS = ("prompts/actor/tools_v1.txt", "prompts/starter/actor_v1.txt")
"""Short enough for the starter actor to learn from."""
TINY = {"train.steps": 1, "train.group_size": 2, "train.tasks_per_step": 1, "actor.max_tokens": 8}


def clerk(request):
    """As an actor, it guesses the order's number unless it is told more. As a curator, it tells it."""
    if "tools" not in request:
        return json.dumps({"step_id": 0, "repair_hint": "Look the order up first."})
    said, last = json.dumps(request["messages"]), request["messages"][-1]["content"]
    if "refunded" in last:
        return "Done."
    name, arguments = "refund", {"order": int(last) if last.isdigit() else 1}
    if "Look the order up" in said and not last.isdigit():
        name, arguments = "find_order", {"customer": re.search(r"Refund (\w+)'s", said)[1]}
    return completion(None, "tool_calls", tool_calls=[{"function": {"name": name, "arguments": json.dumps(arguments)}}])


@pytest.fixture(params=["a tool world", "appworld"])
def world(request, tmp_path):
    """Its name, its model, the tasks to play, and those to try lessons on."""
    if request.param == "a tool world":
        (tmp_path / "mall.py").write_text(SHOP.read_text() + MORE_CUSTOMERS)
        return f"{tmp_path}/mall.py:Mall", clerk, "Ana,Ben", "all"
    starter, root = request.getfixturevalue("tasks"), request.getfixturevalue("root")
    fit = [task_id for task_id in root.select("fit") if task_id.endswith("_1")]
    return "appworld", sloppy_solver(list(starter.values())), ",".join(fit[:3]), ",".join(fit[:9])


def command(*words):
    done = CliRunner().invoke(app, [*map(str, words)], catch_exceptions=False)
    assert done.exit_code == 0, done.output


def as_log():
    """The first row of the data set, as another harness would have logged it."""
    row = json.loads(Path("rows.jsonl").read_text().splitlines()[0])
    Path("log.json").write_text(json.dumps({"model": "m", "messages": row["prompt"] + row["completion"]}))
    return "log.json"


def by_command(name, url, tasks, trials):
    settings = [word for key, value in TINY.items() for word in ("--set", f"{key}={value}")]
    actor = ["--world", name, "--actor-url", url]
    command(
        "collect",
        *actor,
        "--actor",
        "m",
        "--tasks",
        tasks,
        "--out",
        "run",
        "--set",
        f"actor.prompt={PROMPTS[name == 'appworld']}",
    )
    command("check", "run")
    command("repair", "run", "--curator", "m", "--curator-url", url)
    command("replay", "run", "--id", curator.read_run("run").failures()[0].id, "--step", 0, "--hint", "Go on.")
    command("dataset", "run", "--out", "rows.jsonl")
    command("import", as_log(), "--out", "imported", "--world", name, "--task", tasks.split(",")[0])
    command("lessons", "run", "--out", "lessons.json", "--tasks", trials, "--episodes", 1, "--candidates", 1)
    command("actor", "compare", "m", "n", *actor, "--tasks", tasks, "--episodes", 1, "--out", "compared")
    command("actor", "distil", "run", "--actor", "adapters/actor", "--out", "distilled", "--set", "distil.epochs=1")
    (config := Path("../actor.toml")).write_text(f'actor.name = "adapters/actor"\ntrain.tasks = "{tasks}"')
    guide = ["--set", "guide.curator.name=m", "--set", f"guide.curator.url={url}"]
    command("actor", "train", config, "--world", name, "--out", "trained", *settings, *guide)
    return [json.loads(line) for line in Path("rows.jsonl").read_text().splitlines()]


def by_function(name, url, tasks, trials):
    with curator.open_run(
        "run", world=name, actor="m", actor_url=url, settings={"actor.prompt": PROMPTS[name == "appworld"]}
    ) as run:
        run.collect(tasks)
        run.check()
        run.repair(curator.load_curator("m", url))
        run.replay(run.failures()[0], curator.Repair(step_id=0, repair_hint="Go on."))
    rows = curator.make_dataset("run")
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    curator.import_logs(as_log(), "imported", world=name, task=tasks.split(",")[0])
    curator.learn_lessons("run", "lessons.json", tasks=trials, episodes=1, candidates=1)
    curator.compare_actors("m", "n", world=name, tasks=tasks, episodes=1, out="compared", settings={"actor.url": url})
    curator.distil_actor("run", "distilled", actor="adapters/actor", settings={"distil.epochs": 1})
    curator.train_actor("../actor.toml", out="trained", world=name, guide=curator.load_curator("m", url), settings=TINY)
    return rows


def written(folder):
    """All but reports, and what holds times. Records are stored in the order in which they finish."""
    kept = (path for path in folder.rglob("[!.]*") if path.suffix in (".json", ".jsonl", ".safetensors"))
    return {
        path.relative_to(folder): sorted(path.read_bytes().replace(bytes(folder), b"").splitlines())
        for path in kept
        if path.name != "metrics.jsonl" and "checkpoint" not in str(path.relative_to(folder))
    }


def test_each_command_and_its_function_do_the_same(world, tmp_path, monkeypatch):
    name, model, tasks, trials = world
    asked, seen = [], []

    def answer(request):
        asked.append(json.dumps(request, sort_keys=True))
        is_probe = len(request["messages"]) == 1 and not re.search("repair_hint|Task:|Refund", asked[-1])
        return str(request.get("seed")) if is_probe else model(request)

    with serve_chat(answer) as url:
        for way in (by_command, by_function):
            (folder := tmp_path / way.__name__).mkdir()
            monkeypatch.chdir(folder)
            seen.append((way(name, url, tasks, trials), set(asked), written(folder)))
            asked.clear()
    (rows, requests, files), (their_rows, their_requests, their_files) = seen
    assert rows == their_rows != [] and requests == their_requests
    assert Path("trained/final/model.safetensors") in files and files.keys() == their_files.keys()
    assert [path for path in files if files[path] != their_files[path]] == []


def test_config_show_prints_what_training_samples_with_and_imports_no_torch(tmp_path):
    (config := tmp_path / "actor.toml").write_text('out = "o"\nactor.temperature = 0.2\ntrain.temperature = 0.9')
    script = "import sys; sys.modules['torch'] = None; from curator.cli.main import main; main()"
    done = subprocess.run([sys.executable, "-c", script, "config", "show", config, "--json"], capture_output=True)
    assert json.loads(done.stdout)["settings"]["actor.temperature"] == {"value": 0.9, "source": "the method"}


@pytest.mark.parametrize(
    "words",
    [
        "dataset run --out rows.jsonl --lessons nope.json",
        "dataset run --out rows.jsonl --set actor.lessons=nope.json",
        "export run --out outputs --actor m",
        "check run --max-turns 3",
        "check run --set actor.lessons=nope.json",
        "world check examples/shop.py:Shop --set actor.lessons=nope.json",
        "demo --agent program",
        "actor train configs/starter/actor.toml --actor-url http://127.0.0.1:1/v1",
    ],
)
def test_a_command_refuses_what_it_has_no_use_for(words):
    done = CliRunner().invoke(app, words.split())
    assert done.exit_code == 2 and re.search("No such option|has no use for actor", done.output)
