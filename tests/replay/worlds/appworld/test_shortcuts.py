"""Each shortcut of the workers, where it could differ from stock AppWorld. Whole episodes are in test_forking.py."""

import signal

from benchmarks.rig import ScriptedActor
from curator.starter.program import solution
from replay.progress import Progress
from replay.protocols import Action
from replay.worlds.processes.world import ProcessWorld

TASK = "alarms-04_1"
ROUTES = """
def field(f):
    checks = [check.__name__ for check in [*f.validators, *(f.pre_validators or ())]]
    inner = [*(f.sub_fields or ()), *getattr(f.type_, "__fields__", {}).values()]
    return f.name, f.alias, str(f.outer_type_), f.required, str(f.default), checks, [field(g) for g in inner]

def route(r):
    d = r.dependant
    fields = [*d.path_params, *d.query_params, *d.body_params, *d.header_params, r.secure_cloned_response_field]
    return r.path, sorted(r.methods), len(d.dependencies), r.response_model_exclude_unset, [field(f) for f in fields]

addresses = type(requester).__init__.__globals__["_get_api_name_to_doc"]
for mount in requester.client.app.routes:
    if (app := mount.path[1:]) in requester.apps:
        print(app, sorted((name, doc["path"], doc["method"]) for name, doc in addresses(app, include_private_apis=True).items()))
        print(app, [hash(str(route(r))) for r in mount.app.routes if type(r).__name__ == "APIRoute"])
"""
REFUSED = [
    "import sys",
    "import \uff4f\uff53",
    "import json, socket as s",
    "from subprocess import PIPE",
    "def f():\n    import shutil",
    "import xml.dom",
    "from xml.dom import minidom",
    "print(open)\nopen('x')",
    "exit()",
    "import os\nos . listdir('.')",
    "import os as o\no.system('true')",
    "from os import walk as stroll\nstroll('.')",
    "from time import sleep\nsleep(0)",
    "from pathlib import Path\np = Path('x')\np.unlink()",
    'print(f"{json.load(None)}")',
]
ALLOWED = [
    "import os, math as m; print(m.pi)",
    "from collections.abc import Mapping; import os.path",
    "from . import x",
    "print('import sys; open(1)'.replace('1', '2'))",
    "import time; sleep = lambda: 1; print(sleep())",
    "import (",
]

RECORDS = """
def seen(found):
    if isinstance(found, list):
        return [seen(record) for record in found]
    if not (state := getattr(found, "_sa_instance_state", None)):
        return found
    values = sorted((key, repr(value)) for key, value in vars(found).items() if value is not state)
    return state.detached, state.modified, state.identity, values

def tried(read, *arguments, **equal):
    try:
        return seen(read(*arguments, **equal))
    except Exception as error:
        return type(error).__name__

for app in sorted(requester.apps):
    for model in json.codecs.sys.modules[f"appworld.apps.{app}.models"].SQLModel.models():
        if first := model.first():
            reads = [tried(model.by_id, id) for id in (first.id, 0, "1", True, 2**70)] + [model.size()]
            own = {key: value for key, value in sorted(vars(first).items()) if not key.startswith("_")}
            plain = {key: value for key, value in own.items() if type(value) in (int, str, bool)}
            odd = [{key: value} for key in plain for value in (1, "1", False, None, "\\ud800")]
            for equal in ({}, plain, {"id__gt": 1}, {"none": 1}, *({key: own[key]} for key in own), *odd):
                reads += [tried(read, **equal) for read in (model.find_one, model.find_all, model.count)]
            print(model.__name__, len(reads), hash(str(reads + [tried(model.find_all, [first], id=first.id)])))
"""
ODD_CALLS = """
def tried(api, **given):
    try:
        return api(**{"access_token": token} | given)
    except Exception as error:
        return type(error).__name__, str(error)[:300]

texts = ["", " a+b&c=d%41#?/", "é✓", "\\ud800", "a\\nb", "..", "1/", "1/x", "-1", "x" * 20_000, "x" * 70_000]
for value in [*texts, None, True, 1, 1.5, float("nan"), [], [1, "a"], {"a": 1}, {1}, b"a", DateTime.now()]:
    found = [
        tried(apis.phone.search_contacts, query=value),
        tried(apis.phone.show_alarms, page_index=value),
        tried(apis.phone.show_alarm, alarm_id=value),
        tried(apis.phone.show_alarms, access_token=value),
        tried(apis.phone.create_alarm, time="01:00", label=value),
        tried(apis.phone.update_alarm, alarm_id=2, snooze_minutes=value),
        tried(apis.phone.delete_alarm, alarm_id=value),
    ]
    print([hash(str(own)) for own in found], [type(own).__name__ for own in found])
"""
TOKENS = [
    "print(len(apis.phone.show_alarms(access_token=token)))",
    "apis.venmo.show_account(access_token=token)",
    "json.codecs.sys.modules['freezegun'].freeze_time('2099-01-01').start()\napis.phone.show_alarms(access_token=token)",
    "json.codecs.sys.modules['freezegun'].freeze_time('2001-01-01').start()\napis.phone.logout(access_token=token)",
    "apis.phone.show_alarms(access_token=token)",
]
DEEP = """
def descend():
    try:
        left = descend()
    except RecursionError:
        return 50
    if left == 0:
        print(apis.phone.create_alarm(access_token=token, time="01:00"))
    return left - 1
descend();
"""


async def outputs(record, stock, codes):
    found = [step.output for step in (await record(TASK, codes)).steps]
    assert found == stock(TASK, codes, [])["outputs"]
    return found


async def test_routes_that_are_built_late_are_those_of_stock(record, stock):
    wrong = "apis.phone.login(username='x', password='y')", "apis.venmo.signup(email=1)", "apis.phone.index()"
    *_, listed = await outputs(record, stock, [*wrong, ROUTES])
    assert listed.count("'GET'") > 100 and "[cut:" not in listed


async def test_an_app_that_raises_looks_the_same_without_a_thread(record, stock, tasks):
    calls = [f"print(apis.phone.show_alarm(access_token=token, alarm_id={n}))" for n in (10**30, 999, 1)]
    _, crashed, refused, shown = await outputs(record, stock, [solution(tasks[TASK])[0], *calls])
    assert "OverflowError" in crashed and "409" in refused and "snooze" in shown


async def test_calls_with_odd_values_are_answered_as_over_http(record, stock, tasks):
    *_, listed = await outputs(record, stock, [solution(tasks[TASK])[0], ODD_CALLS])
    assert len(listed.splitlines()) == 22 and all(kind in listed for kind in ("list", "dict", "tuple"))


async def test_a_token_that_was_good_still_expires_and_is_logged_out(record, stock, tasks):
    _, *found = await outputs(record, stock, [solution(tasks[TASK])[0], *TOKENS])
    assert ["401" in output for output in found] == [False, True, True, False, True]


async def test_a_call_from_deep_in_the_actors_stack_has_room(record, stock, tasks):
    *_, created = await outputs(record, stock, [solution(tasks[TASK])[0], DEEP])
    assert "alarm_id" in created


async def test_a_call_that_the_time_limit_falls_in_is_finished(strict, tasks):
    """The limit's signal is raised as the app writes."""
    world = await strict.engine.open(TASK)
    count = "print(len(apis.phone.show_alarms(access_token=token, page_limit=20)))"
    before = int((await world.execute(Action(f"{solution(tasks[TASK])[0]}\n{count}"))).output)
    late = f"""
modules = json.codecs.sys.modules
modules["appworld.apps.phone.models"].Alarm._pre_change = lambda *_: modules["signal"].raise_signal({signal.SIGALRM:d})
apis.phone.create_alarm(access_token=token, time="01:00")
"""
    assert "timed out" in (await world.execute(Action(late))).output
    assert int((await world.execute(Action(count))).output) == before + 1
    await world.close()


async def test_records_that_are_read_without_a_session_are_those_of_stock(record, stock, tasks):
    *_, listed = await outputs(record, stock, [*solution(tasks[TASK])[:-1], RECORDS])
    assert len({line.split()[0] for line in listed.splitlines()}) > 5 and "Alarm " in listed and "[cut:" not in listed


async def test_the_quick_syntax_check_refuses_what_stock_refuses(record, stock):
    found = await outputs(record, stock, [*REFUSED, *ALLOWED])
    assert ["is not allowed" in output for output in found] == [True] * len(REFUSED) + [False] * len(ALLOWED)


async def test_the_shell_that_the_parent_made_is_as_new(record, stock):
    found = await outputs(record, stock, ["print(sorted(globals()))", "print(get_ipython().execution_count, len(In))"])
    assert "requester" in found[0]


async def test_a_task_with_a_whole_database_does_not_get_the_preloaded_base(strict, record, tasks):
    codes = solution(tasks["alarms-04_2"])
    whole = await record("alarms-04_2", codes, strict.engine)
    assert whole.verdict.passed and whole.steps == (await record("alarms-04_2", codes)).steps


async def test_only_a_task_that_is_played_several_times_is_forked(replayer_for, monkeypatch):
    forks, fork = [], ProcessWorld.fork
    monkeypatch.setattr(ProcessWorld, "fork", lambda world: forks.append(world) or fork(world))
    actor = ScriptedActor(lambda _: "print('used' in globals()); used = apis.supervisor.complete_task()")
    for name, episodes, concurrency, expected in (("once", 1, 3, 0), ("group", 3, 3, 3), ("in turn", 3, 1, 0)):
        forks.clear()
        replayer = replayer_for(actor, name=name, concurrency=concurrency)
        played = map(replayer.run.find, await replayer.collect([TASK], episodes, Progress()))
        assert [trajectory.steps[0].output for trajectory in played] == ["False\n"] * episodes
        assert len(forks) == expected
