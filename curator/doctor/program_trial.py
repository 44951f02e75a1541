"""Tries an agent program: one episode, and then the same again from its record."""

from collections.abc import AsyncIterator
from typing import cast

from curator.commands.check import check_run
from curator.commands.collect import play_tasks
from curator.doctor.findings import TROUBLE, Finding
from curator.plan.resolver import Plan
from curator.session.actor_setup import ActorSetup
from curator.session.session import Session
from curator.worlds import WORLDS, find_tasks
from replay.errors import Fault
from replay.progress import Progress
from replay.protocols import Cue, Program
from replay.settings.engines import PROGRAM, EngineSettings
from replay.settings.schema import PlaySettings
from replay.store.run import write_run
from replay.worlds.outside import ADVICE, collecting
from replay.worlds.scratch import scratch_folder


async def try_program(plan: Plan[PlaySettings]) -> AsyncIterator[Finding]:
    """Without an actor, it is only run up to its first call."""
    settings = plan.settings
    try:
        if not settings.actor.name:
            yield await _first_call(settings.engine)
            return
        setup = ActorSetup(plan)
        with scratch_folder() as scratch:
            with collecting():
                played = await play_tasks(setup, Session(), scratch / "run", setup.tasks.select("all")[:1], 1)
            with write_run(scratch / "run") as run:
                episode = run.find(*played.ids)
                if episode.verdict is None:
                    raise Fault(episode.fault)
                did = f"took {len(episode.steps)} step(s) on {episode.task_id}, and {episode.verdict.describe()}"
                yield Finding("actor", "ok", f"The program {did}")
                if not settings.engine.outside:
                    yield Finding("replay", "warning", "Not tried, since --outside is not given", ADVICE)
                    return
                await check_run(run, settings.engine, played.ids, 1, Progress())
                (check,) = run.checks
    except TROUBLE as error:
        yield Finding("program", "failed", str(error), "See docs/how-to/own-agent.md.")
        return
    if check.reason:
        yield Finding("replay", "failed", check.reason, f"It seems that {WORLDS[PROGRAM].advice}")
    else:
        yield Finding("replay", "ok", "It repeats itself" + (", with new ids, times or paths" if check.drift else ""))


async def _first_call(settings: EngineSettings) -> Finding:
    tasks = find_tasks(settings)
    async with tasks.open() as engine:
        program = cast(Program, await engine.open(tasks.select("all")[0]))
        try:
            asked = await program.begin(Cue())
        finally:
            await program.close()
    assert asked
    detail = f"It calls {asked.wire.body.get('model')} at /{asked.wire.route}, with {len(asked.tools)} tool(s)"
    return Finding("program", "ok", detail, "To try a whole episode, give --actor-url.")
