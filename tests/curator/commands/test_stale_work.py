"""Stored work of another server, a default folder or a nameless object never passes for fresh."""

import json

import pytest

import curator
from benchmarks.rig import completion, serve_chat
from replay.files import bundled
from tests.curator.api.desk import HINT, WRONG, Adviser, Clerk

SHOP, DESK = f"{bundled('examples/shop.py')}:Shop", "tests.curator.api.desk:Desk"
ORDERS = {"Ana": 7, "Ben": 8, "Cy": 9, "Di": 10}


class Server:
    """As an actor it refunds the order if it is `able` or has the hint. As a curator it gives `hint`."""

    def __init__(self, able=False, hint=HINT):
        self.able, self.hint, self.requests = able, hint, 0

    def __call__(self, request):
        self.requests += 1
        if "tools" not in request:
            return json.dumps({"step_id": 0, "repair_hint": self.hint})
        asked = request["messages"][0]["content"]
        if request["messages"][-1]["role"] == "tool" or not (self.able or HINT in asked):
            return "Done."
        order = next(order for name, order in ORDERS.items() if f"Refund {name}" in asked)
        call = {"function": {"name": "refund", "arguments": json.dumps({"order": order})}}
        return completion(None, "tool_calls", tool_calls=[call])


@pytest.fixture
def serve(listen):
    return lambda **behaviour: listen(Server(**behaviour))


@pytest.fixture
def figures(invoke):
    return lambda *arguments: json.loads(invoke(*arguments, "--json").stdout)


def test_a_comparison_reuses_only_a_named_folder_at_the_same_addresses(serve, figures):
    weak, strong = serve(), serve(able=True)
    compare = ["actor", "compare", "ft", "ft", "--world", SHOP, "--episodes", 1, "--actor-url", weak.url, "--b-url"]
    assert figures(*compare, strong.url)["difference"]["tgc"] == 1

    strong.able = False
    again = figures(*compare, strong.url)
    assert (again["difference"]["tgc"], again["reused"]) == (0, {"trajectories": 0})

    named = [*compare[:-1], "--out", "runs/compare-2", "--b-url"]
    moved = figures(*named, serve(able=True).url)
    assert (moved["difference"]["tgc"], moved["reused"]) == (1, {"trajectories": 1})
    asked = weak.requests, strong.requests
    assert figures(*named, strong.url)["reused"] == {"trajectories": 2} and asked == (weak.requests, strong.requests)


@pytest.mark.parametrize(("command", "score"), [("eval", "tgc"), ("plan", "pass_rate")])
def test_an_actor_at_another_address_is_played_again(serve, figures, tmp_path, command, score):
    (tmp_path / "a.toml").write_text('out = "kept"\n[eval]\nepisodes = 2\n[plan]\nepisodes = 2')
    run = ["actor", command, "a.toml", "--world", SHOP, "--tasks", "Ana", "--actor", "ft", "--actor-url"]
    weak = serve()
    assert [figures(*run, server.url)[score] for server in (weak, serve(able=True))] == [0, 1]
    assert figures(*run, weak.url)["reused"] == {"trajectories": 2} and weak.requests == 2


def test_a_curator_at_another_address_is_asked_again_or_refused(serve, figures, invoke, tmp_path):
    first, second = serve(), serve(hint=WRONG)
    collect = ["collect", "--world", SHOP, "--tasks", "Ana", "--actor", "m", "--actor-url", first.url, "--out", "run"]
    assert [figures(*collect)["reused"]["trajectories"] for _ in range(2)] == [0, 1]
    repair = ["repair", "run", "--curator", "c", "--curator-url"]
    figures(*repair, first.url)

    # As a run of an earlier release is, which has the address only among its settings.
    header = json.loads((tmp_path / "run/run.json").read_text())
    del header["systems"]["Joint zero-shot"]["curator.url"]
    (tmp_path / "run/run.json").write_text(json.dumps(header))

    assert "moved_from" in invoke(*repair, second.url, "--system", "Joint zero-shot", status=2).stderr
    other = figures(*repair, second.url)
    assert sorted(system["macro"]["repair_at_3"] for system in other["systems"].values()) == [0, 1]
    assert other["reused"] == {"trajectories": 0, "proposals": 0, "branches": 3, "rows": 0}
    asked = first.requests
    assert figures(*repair, first.url)["reused"] == {"trajectories": 0, "proposals": 1, "branches": 6, "rows": 1}
    assert first.requests == asked

    figures("pool", "run", "--out", "pool")
    for server, status in ((first, 0), (first, 0), (second, 2)):
        system = f'[systems.C]\nname = "c"\nurl = "{server.url}"\ntrained_on = []'
        (tmp_path / "e.toml").write_text(f'out = "eval"\npool = "pool"\n{system}')
        invoke("eval", "e.toml", status=status)


def test_a_mistyped_address_leaves_no_system_and_a_moved_server_keeps_its_work(serve, figures, invoke):
    first, moved = serve(), serve()
    figures("collect", "--world", SHOP, "--tasks", "Ana", "--actor", "m", "--actor-url", first.url, "--out", "run")
    repair = ["repair", "run", "--curator", "c", "--set", "curator.retry_seconds=0", "--curator-url"]
    figures(*repair, first.url)
    with serve_chat(lambda request: "") as gone:
        pass
    invoke(*repair, gone, status=1)
    result = figures(*repair, moved.url, "--set", f"curator.moved_from={first.url}")
    assert list(result["systems"]) == ["Joint zero-shot"] and result["reused"]["rows"] == 1 and not moved.requests


def test_a_pool_does_not_take_two_addresses_for_one_actor(serve, figures, invoke):
    servers = serve(), serve()
    collect = ["collect", "--world", SHOP, "--tasks", "Ana", "--actor", "m"]
    for seed, server in enumerate(servers):
        figures(*collect, "--actor-url", server.url, "--seed", seed, "--out", f"run{seed}")
    assert "moved_from" in invoke("pool", "run0", "run1", "--out", "pool", status=2).stderr
    figures(*collect, "--actor-url", servers[0].url, "--set", f"actor.moved_from={servers[1].url}", "--out", "run1")
    assert figures("pool", "run0", "run1", "--out", "pool")["actors"] == {"m": 2}


class Critic:
    def __init__(self, hint):
        self.hint = hint

    def propose(self, trajectory, draw=0):
        return curator.Repair(step_id=1, repair_hint=self.hint)


def test_every_nameless_curator_is_asked_and_a_named_one_continues(tmp_path):
    with curator.open_run(tmp_path, actor=Clerk(), world=DESK) as run:
        run.collect(["Ana", "Ben"])
        run.repair(Critic(HINT))
        (row,) = run.repair(Critic(WRONG), limit=1)
        assert (row.system, row.repair.repair_hint) == ("Critic", WRONG)
        run.repair(Adviser())
        with pytest.raises(curator.BadInput, match="another"):
            run.repair(Critic(WRONG), system=HINT)
    with curator.open_run(tmp_path, actor=Clerk()) as run:
        assert [row.repair.repair_hint for row in run.rows() if row.system == "Critic (earlier 1)"] == [HINT] * 2
        run.repair(Adviser())
        assert not run.usage and (run.reused["proposals"], run.reused["rows"]) == (2, 2)


def test_a_nameless_actor_plays_again_and_the_earlier_work_is_kept(tmp_path):
    def session(diligent):
        return curator.open_run(tmp_path, actor=Clerk(None, diligent), world=DESK)

    with session(diligent=False) as run:
        run.collect(["Ana"])
        run.collect(["Ben"])
        assert [curator.utility(row) for row in run.repair(Adviser())] == [1.25] * 2
    with session(diligent=True) as run:
        assert [curator.utility(row) for row in run.repair(Adviser())] == [0] * 2
        assert run.collect(["Ana"])[0].verdict.passed and not run.rows() and not run.failures()
        assert not run.reused["trajectories"] and not run.reused["branches"]
    assert [curator.utility(row) for row in curator.read_run(tmp_path / "earlier/run").rows()] == [1.25] * 2


def test_two_nameless_actors_of_one_class_are_two_actors(tmp_path):
    given = {"world": DESK, "tasks": "Ana", "episodes": 1, "out": tmp_path}
    lazy, diligent = Clerk(None), Clerk(None, diligent=True)
    assert curator.compare_actors(lazy, diligent, **given)["difference"]["tgc"] == 1
    assert curator.compare_actors(diligent, lazy, **given)["difference"]["tgc"] == -1


def test_a_nameless_guide_continues_no_training(tmp_path):
    (tmp_path / "checkpoint.pt").touch()
    with pytest.raises(curator.BadInput, match="has no `name`"):
        curator.train_actor("configs/starter/guided.toml", out=tmp_path, guide=Critic(HINT))


ORDER_FILE_WORLD = """
from pathlib import Path
from tests.curator.api.desk import Desk

class Filed(Desk):
    def check(self, reply):
        return self.refunded == [int(Path(__file__).with_name("order.txt").read_text())]
"""


def test_a_comparison_is_played_again_once_the_worlds_data_has_changed(tmp_path):
    (tmp_path / "filed.py").write_text(ORDER_FILE_WORLD)
    given = {"world": f"{tmp_path / 'filed.py'}:Filed", "tasks": "Ana", "episodes": 1, "out": tmp_path / "out"}
    found = []
    for order in ("7", "7", "80"):
        (tmp_path / "order.txt").write_text(order)
        figures = curator.compare_actors(Clerk(), Clerk("Diligent", diligent=True), **given)
        found.append((figures["b"]["tgc"], figures["reused"]["trajectories"]))
    assert found == [(1, 0), (1, 2), (0, 0)]
