"""A fork must be indistinguishable from stock AppWorld playing from the start."""

import asyncio

from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from curator.starter.program import solution
from replay.protocols import Action
from replay.records import Step
from replay.settings.engines import AppWorldSettings
from replay.worlds.appworld.engine import open_engine

TASK = "alarms-04_1"
LOGINS = """
me = apis.supervisor.show_profile()
passwords = {p["account_name"]: p["password"] for p in apis.supervisor.show_account_passwords()}
tokens = {app: getattr(apis, app).login(username=me["phone_number" if app == "phone" else "email"], password=word)["access_token"] for app, word in passwords.items()}
token, total = tokens["phone"], 0
"""
ACTIONS = [
    "total += {n}; print(total)",
    "print(random.random(), random.randint(0, {n}))",
    "print(datetime.datetime.now(), DateTime.now())",
    "print(list({{'a{n}', 'b', 'c', 'd'}}))",
    "def twice(x): return 2 * x + total",
    "print(twice({n}))",
    "print(1 / ({n} - 3))",
    "this is not python",
    "print(apis.phone.show_alarms(access_token=token, page_limit=20))",
    "print(apis.phone.create_alarm(access_token=token, time='0{n}:30', snooze_minutes=random.randint(1, 9)))",
    "print(apis.phone.delete_alarm(access_token=token, alarm_id={n}))",
    "print(apis.phone.update_alarm(access_token=token, alarm_id={n}, enabled=False))",
    "print(apis.phone.logout(access_token=token))",
    "print(apis.simple_note.create_note(access_token=tokens['simple_note'], title='t{n}', content='é'))",
    "print(apis.simple_note.search_notes(access_token=tokens['simple_note'], query='t{n}'))",
    "print(apis.todoist.create_project(access_token=tokens['todoist'], name='p{n}'))",
    "print(apis.venmo.create_transaction(access_token=tokens['venmo'], receiver_email='ada@example.com', amount={n}))",
    "print(apis.venmo.create_transaction(access_token=tokens['venmo'], receiver_email='ben@example.com', amount={n}))",
    "print(apis.api_docs.show_api_doc(app_name='phone', api_name='login'))",
    "apis.supervisor.complete_task()",
    "apis.supervisor.complete_task(answer={n}, status='fail')",
]
DUMP = """
handler = type(requester).__init__.__globals__["set_local_dbs"].__globals__["CachedDBHandler"]
for path, (database, _) in sorted(handler.cache.items()):
    if "task_output" in path:
        connection = database.raw_connection().connection
        for (table,) in connection.execute("select name from sqlite_master where type = 'table'").fetchall():
            if "fts" not in table and (rows := connection.execute(f'select * from "{table}"').fetchall()):
                print(path, table, rows)
"""
# The thread holds its lock until the worker pauses to wait for it, however late the fork is asked for.
LOCKING = """
modules = json.codecs.sys.modules
threads, serving = modules['_thread'], modules['canopy_worker.serving']
gate, lock = threads.allocate_lock(), threads.allocate_lock()
gate.acquire(), lock.acquire()
threads.start_new_thread(lambda: (gate.acquire(), lock.release()), ())
serving.sleep = lambda seconds, pause=serving.sleep: (gate.locked() and gate.release(), pause(seconds))
print(lock.locked())
"""
actions = st.lists(
    st.builds(lambda code, n: code.format(n=n), st.sampled_from(ACTIONS), st.integers(1, 9)), min_size=4, max_size=12
)


async def finish(world, codes):
    outcomes = [await world.execute(Action(code)) for code in codes]
    inspector = await world.fork()  # Reading the tables is flagged, so a copy does it.
    tables = (await inspector.execute(Action(DUMP))).output
    await inspector.close()
    verdict = (await world.judge()).verdict
    return [*(outcome.output for outcome in outcomes), tables], verdict.model_dump(), outcomes[-1].ending


async def test_forked_branches_equal_stock_appworld(engine, stock, tasks):
    loop, verdicts = asyncio.get_running_loop(), set()

    async def compare(codes, checkpoint_id, other):
        prefix, own = codes[:checkpoint_id], codes[checkpoint_id:]
        expected = [await asyncio.to_thread(stock, TASK, prefix, [*steps, DUMP]) for steps in (own, other)]
        recorded = [
            Step(reply="", code=code, output=output, failed=output.startswith("Execution failed."))
            for code, output in zip(prefix, expected[0]["outputs"], strict=False)
        ]
        checkpoint = await engine.open(TASK, recorded)
        assert checkpoint.drift == []
        # One sibling is forked before the other has written, and one after.
        early, first = await checkpoint.fork(), await checkpoint.fork()
        found = [await finish(first, own), await finish(early, other), await finish(await checkpoint.fork(), other)]
        await checkpoint.close()
        for (outputs, verdict, ending), reference in zip(found, [*expected, expected[1]], strict=True):
            assert "alarms" in outputs[-1]
            assert outputs == reference["outputs"][checkpoint_id:]
            assert verdict == reference["verdict"]
            assert (ending == "completed") == reference["completed"]
            verdicts.add(verdict["score"])

    @settings(max_examples=20, phases=[Phase.generate])  # Shrinking a failure would take minutes.
    @given(actions, actions, st.booleans(), st.data())
    def check(codes, other, solves, data):
        codes = [LOGINS, *codes]
        other = [*solution(tasks[TASK]), *other[:2]] if solves else other
        asyncio.run_coroutine_threadsafe(
            compare(codes, data.draw(st.integers(0, len(codes) - 1)), other), loop
        ).result()

    await asyncio.to_thread(check)
    assert len(verdicts) >= 3, "the examples must reach different verdicts to say anything about them"


async def test_variables_and_random_state_carry_over_and_no_write_repeats(engine, record):
    prefix = [LOGINS, "drawn = random.random()", "apis.phone.create_alarm(access_token=token, time='03:00', label='X')"]
    probe = "print(drawn, random.random(), [a['label'] for a in apis.phone.show_alarms(access_token=token, page_limit=20)].count('X'))"
    unbroken = await record(TASK, [*prefix, probe])
    checkpoint = await engine.open(TASK, unbroken.steps[:3])
    for _ in range(2):
        branch = await checkpoint.fork()
        assert (await branch.execute(Action(probe))).output == unbroken.steps[3].output
        await branch.execute(Action(prefix[2] + "; drawn = None; apis.phone.logout(access_token=token)"))
        await branch.close()
    await checkpoint.close()
    first, second, copies = unbroken.steps[3].output.split()
    assert first != second and copies == "1"


async def test_a_branch_has_no_variable_from_after_its_checkpoint(engine, record):
    trajectory = await record(TASK, ["early = 1", "late = 2"])
    checkpoint = await engine.open(TASK, trajectory.steps[:1])
    assert "NameError" in (await checkpoint.execute(Action("print(early, late)"))).output
    await checkpoint.close()


async def test_no_fork_inherits_a_lock_from_a_running_thread(engine):
    world = await engine.open(TASK)
    assert (await world.execute(Action(LOCKING))).output == "True\n"
    branch = await world.fork()
    assert (await branch.execute(Action("print(lock.locked())"))).output == "False\n"
    await branch.close()
    await world.close()


async def test_an_infinite_amount_is_judged_as_stock_judges_it(record, stock):
    pay = "print(apis.venmo.create_payment_request(access_token=tokens['venmo'], user_email='{}@example.com', amount='inf'))"
    codes = [LOGINS, pay.format("ada"), pay.format("ben")]
    trajectory = await record(TASK, codes)
    assert any("payment_request_id" in step.output for step in trajectory.steps)
    assert trajectory.verdict.model_dump() == stock(TASK, [], codes)["verdict"]
    assert trajectory.verdict.score > 0


async def test_without_fork_the_prefix_is_run_again_in_a_new_process(root, interpreter, record, tasks):
    trajectory = await record(TASK, ["x = random.random()", *solution(tasks[TASK]), "print(x, random.random())"])
    async with open_engine(root, interpreter, AppWorldSettings(fork=False)) as plain:
        checkpoint = await plain.open(TASK, trajectory.steps[:3])
        branch = await checkpoint.fork()
        assert [(await branch.execute(Action(s.code))).output for s in trajectory.steps[3:]] == [
            s.output for s in trajectory.steps[3:]
        ]
        assert (await branch.judge()).verdict == trajectory.verdict
        assert trajectory.verdict.passed
