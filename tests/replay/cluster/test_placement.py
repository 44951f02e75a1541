import asyncio
import logging
import pickle
import shutil

import pytest

from curator.worlds import find_tasks, places_on_node
from replay.cluster import server
from replay.cluster.server import NodeSetup
from replay.errors import BadInput, Fatal
from replay.protocols import Action
from replay.settings.engines import AppWorldSettings


async def test_checkpoints_follow_the_cpus_and_branches_their_checkpoint(rack, spread, until):
    engine = await spread(head=0, small=1, large=3)
    checkpoints = await asyncio.gather(*(engine.open(f"task{n}") for n in range(8)))
    assert [len(rack.worlds(name)) for name in ("head", "small", "large")] == [0, 2, 6]

    crowded = int(rack.worlds("small")[0].task_id[4:])
    branches = await asyncio.gather(*(checkpoints[crowded].fork() for _ in range(5)))
    later = await asyncio.gather(*(engine.open("later") for _ in range(8)))
    assert [len(rack.worlds(name)) for name in ("small", "large")] == [2 + 5, 6 + 8]

    for world in (*checkpoints, *branches, *later):
        await world.close()
    await until(lambda: not rack.worlds("small") and not rack.worlds("large"))


async def test_a_node_that_joins_gets_work_unless_its_data_differ(rack, spread, until, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("replay"), "propagate", True)
    engine = await spread(first=1)
    await engine.open("early")
    rack.join("stale", 8, data="theirs")
    rack.join("second", 1)
    await until(lambda: len(engine.placement.nodes) == 2 and "node stale is refused" in caplog.text)
    await engine.open("late")
    assert [len(rack.worlds(name)) for name in ("first", "second", "stale")] == [1, 1, 0]


async def test_a_node_with_other_data_is_refused_by_name(rack, spread):
    rack.join("stale", data="theirs")
    with pytest.raises(BadInput, match=r"node stale is refused: .*its engine.data is theirs, not the driver's ours"):
        await spread(fine=1)


async def test_a_node_with_another_release_is_refused_by_name(spread, monkeypatch):
    other = server.release() | {"version of canopy-curator": "0.0.1"}
    monkeypatch.setattr(server, "release", lambda: other)
    with pytest.raises(BadInput, match=r"node old is refused: its version of canopy-curator is 0\.0\.1"):
        await spread(old=1)


async def test_a_node_whose_server_never_starts_is_refused_by_name(rack, spread):
    rack.launch = lambda key, machine: asyncio.sleep(0)
    with pytest.raises(BadInput, match="node bare is refused: its server does not start"):
        await spread(bare=1)


async def test_a_cluster_without_cpus_is_bad_input(spread):
    with pytest.raises(BadInput, match="no node with CPUs"):
        await spread(head=0)


async def test_an_error_on_a_node_names_it(rack, spread):
    async def on_step(name, code):
        raise OSError("No space left on device")

    rack.on_step = on_step
    world = await (await spread(full=1)).open("task")
    with pytest.raises(Fatal, match="on node full: OSError: No space left"):
        await world.execute(Action("a"))


@pytest.mark.parametrize("delay", range(8))
async def test_work_that_is_cancelled_at_any_moment_leaves_no_world(rack, spread, delay):
    engine = await spread(only=1)
    rack.on_step = lambda name, code: asyncio.Event().wait()
    checkpoint, stepping = await engine.open("task"), await engine.open("task")
    calls = [
        asyncio.ensure_future(work) for work in (engine.open("task"), checkpoint.fork(), stepping.execute(Action("a")))
    ]
    for _ in range(delay + 1):
        await asyncio.sleep(0)
    for call in calls:
        call.cancel()
    for made in await asyncio.gather(*calls, return_exceptions=True):
        if not isinstance(made, BaseException):
            await made.close()
    await checkpoint.close()
    for _ in range(200):  # Far more turns of the loop than a late request needs to make its world.
        await asyncio.sleep(0)
    assert not rack.worlds("only") and not engine.placement.nodes[0].worlds


async def test_a_close_that_overtakes_its_open_leaves_no_world(rack, spread):
    (node,) = (await spread(only=1)).placement.nodes
    for request in (("close", 7), ("open", 7, "task", ())):
        await rack.ask(node.key, pickle.dumps(request))
    assert not rack.worlds("only")


def test_a_node_finds_the_tasks_and_the_interpreter_at_its_own_paths(copy_root, tmp_path, monkeypatch):
    driver, own = (copy_root(tmp_path / name, ["alarms-01_1"]).path for name in ("driver", "node"))
    facts = find_tasks(AppWorldSettings(root=str(driver))).facts()
    settings = AppWorldSettings(root=str(driver), python=str(tmp_path / "only/on/the/driver"))
    setup = NodeSetup(settings, facts, places_on_node, find_tasks)

    (driver / "data/tasks/alarms-01_1/extra").write_text("stale")
    with pytest.raises(BadInput, match=r"its engine\.data is"):
        setup.find()
    monkeypatch.setenv("APPWORLD_ROOT", str(own))
    assert setup.find().root.path == own
    shutil.rmtree(driver)
    assert setup.find().root.path == own
    assert [place.root for place in places_on_node(AppWorldSettings(root="starter"))] == ["starter"]
