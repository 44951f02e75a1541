"""Makes a world that runs shell commands answer as mini-swe-agent's harness does, so that its episodes go on there."""

import re
from collections.abc import Sequence
from dataclasses import replace

from replay.actions.shell import BASH_TOOL, SHELL_FORMATS, observation, submission_in
from replay.protocols import Action, Engine, Judgement, Outcome, Result, Task, World
from replay.records import FAILURE, Call, Message, Step
from replay.settings.schema import ActorSettings
from replay.worlds.prefix import replay_steps

_HEAD = re.compile(rf"{re.escape(FAILURE)} (?:Exit status (-?\d+)\.|([^\n]*))\n?")
_NO_COMMAND = "Nothing was run. A reply must hold exactly one command, in the form that the first message shows."
_NO_CALL = "Nothing was run. A reply must call the bash tool, with the command as its `command` argument."


def for_actor(engine: Engine, actor: ActorSettings) -> Engine:
    return ShellEngine(engine, actor) if actor.action_format in SHELL_FORMATS else engine


class ShellEngine:
    def __init__(self, engine: Engine, actor: ActorSettings) -> None:
        self._engine, self._actor = engine, actor

    def task(self, task_id: str) -> Task:
        task = self._engine.task(task_id)
        return replace(task, tools=[BASH_TOOL]) if self._actor.action_format == "shell_tool" else task

    async def open(self, task_id: str, prefix: Sequence[Step] = ()) -> "ShellWorld":
        world = ShellWorld(await self._engine.open(task_id), self._actor)
        try:
            world.drift = await replay_steps(world.execute, prefix, shell=True)
        except BaseException:
            await world.close()
            raise
        return world


class ShellWorld:
    def __init__(self, world: World, actor: ActorSettings, drift: Sequence[int] = ()) -> None:
        self._world, self._actor, self.drift = world, actor, drift

    async def execute(self, action: Action) -> Outcome:
        if self._actor.action_format == "shell":
            return await self._run(action.code) if action.code else Outcome(_NO_COMMAND, failed=True)
        if not action.calls:
            return Outcome(followup=[Message(role="user", content=_NO_CALL)])
        ran: list[Outcome] = []
        for call in action.calls:
            ran.append(await self._call(call) if not ran or not ran[-1].ending else replace(ran[-1], output=""))
        results = [Result(outcome.output, outcome.failed) for outcome in ran]
        return Outcome(ending=ran[-1].ending, wrote=any(outcome.wrote for outcome in ran), results=results)

    async def _call(self, call: Call) -> Outcome:
        command = call.arguments.get("command") if isinstance(call.arguments, dict) else None
        if call.name != "bash" or not isinstance(command, str):
            return Outcome(_NO_CALL, failed=True)
        return await self._run(command.strip() or "true")

    async def _run(self, command: str) -> Outcome:
        outcome = await self._world.execute(Action(command))
        head = _HEAD.match(outcome.output) if outcome.failed else None
        text, status = (outcome.output[head.end() :], int(head[1] or -1)) if head else (outcome.output, 0)
        if not outcome.failed and (submission := submission_in(text)) is not None:
            return replace(outcome, output=submission, ending="completed")
        problem = (head[2] or "") if head else ""
        shown = observation(self._actor.shell_template, text, status, problem)
        return replace(outcome, output=shown if problem in shown else f"{problem}\n{shown}")

    async def fork(self) -> "ShellWorld":
        return ShellWorld(await self._world.fork(), self._actor, self.drift)

    async def judge(self) -> Judgement:
        return await self._world.judge()

    async def close(self) -> None:
        await self._world.close()
