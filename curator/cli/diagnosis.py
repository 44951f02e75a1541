"""Tries each thing that a run needs, and says how to mend what does not work."""

import os
import shutil
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from pathlib import Path

from curator.curators.chat_models import Model
from curator.curators.from_settings import find_curator
from curator.doctor.findings import TROUBLE, Finding
from curator.doctor.tool_probe import examine_tools
from curator.plan.choices import Choices
from curator.plan.resolver import RunSettings, plan_play
from curator.worlds import STARTER, appworld_tasks, find_tasks, spread_worlds
from replay.branching.scheduling import together
from replay.cluster.engine import ClusterEngine
from replay.cluster.node import Node
from replay.errors import BadInput, Fatal
from replay.files import cache_folder
from replay.protocols import Action, Actor, Request
from replay.records import Message
from replay.settings.engines import PROGRAM, AppWorldSettings, EngineSettings, SweSettings
from replay.settings.schema import ModelSettings
from replay.worlds.appworld.engine import open_engine
from replay.worlds.appworld.interpreter import TESTED_VERSION, Interpreter, find_interpreter
from replay.worlds.appworld.root import Root
from replay.worlds.appworld.sandbox import ADVICE, find_sandbox
from replay.worlds.scratch import scratch_folder

_QUESTION = [Message(role="user", content="Make up the first two sentences of a story.")]
_API_CALL = "print(len(apis.supervisor.show_account_passwords()))"
_PROBE_TOKENS = 48
_LOW_DISK = 2 * 2**30


async def _examine_appworld(settings: AppWorldSettings) -> AsyncIterator[Finding]:
    """Each part is tried only if those that it rests on work."""
    try:
        interpreter = find_interpreter(settings.python)
    except TROUBLE as error:
        yield Finding(
            "engine", "failed", str(error), "Without --appworld-python, AppWorld is installed into the cache."
        )
        return
    detail = f"AppWorld {interpreter.version} at {interpreter.executable}, for data {interpreter.data_version or '?'}"
    if interpreter.version == TESTED_VERSION:
        yield Finding("engine", "ok", detail)
    else:
        yield Finding(
            "engine", "warning", detail, f"Only {TESTED_VERSION} has been run. Try `curator check` on your logs."
        )
    try:
        root = appworld_tasks(settings).root
        yield _data(root, settings)
    except TROUBLE as error:
        yield Finding(
            "data", "failed", str(error), "Fetch it with `curator download DIR`, and give --appworld-root DIR."
        )
        return
    sandbox = _sandbox(root, interpreter, settings)
    yield sandbox
    yield await _world(
        root, interpreter, settings if sandbox.status == "ok" else settings.model_copy(update={"sandbox": "off"})
    )


async def _examine_any(settings: EngineSettings) -> AsyncIterator[Finding]:
    try:
        tasks = find_tasks(settings)
        ids = sorted(tasks.task_ids())
        yield Finding("data", "ok", f"{len(ids)} tasks in {len(set(map(tasks.scenario, ids)))} scenario(s)")
        yield Finding("sandbox", "ok", _sandbox_of(settings))
        if settings.kind == PROGRAM:  # It is tried with its actor.
            return
        async with tasks.open() as engine:
            await (await engine.open(ids[0])).close()
    except TROUBLE as error:
        yield Finding("world", "failed", str(error), "See the manual's page on this world.")
    else:
        yield Finding("world", "ok", f"Opened and checked {ids[0]}")


def _sandbox_of(settings: EngineSettings) -> str:
    if isinstance(settings, SweSettings):
        checkouts = "" if settings.runtime == "bubblewrap" else ", and those of a checkout in bubblewrap"
        return f"Shell commands run in {settings.runtime}{checkouts}"
    if settings.kind == PROGRAM:
        return "None: the program runs with your rights"
    return "None: the actor runs no code, and the tools run with your rights"


async def examine_engine(settings: EngineSettings) -> AsyncIterator[Finding]:
    """On this machine, and if it works here, on each node of the cluster."""
    sound = True
    async for finding in (
        _examine_appworld(settings) if isinstance(settings, AppWorldSettings) else _examine_any(settings)
    ):
        sound &= finding.status != "failed"
        yield finding
    if sound and settings.ray:
        for finding in await _cluster(settings):
            yield finding


async def _cluster(settings: EngineSettings) -> list[Finding]:
    try:
        tasks = find_tasks(settings)
        async with spread_worlds(tasks, settings) as engine:
            return await together(_node(engine, node, min(tasks.task_ids())) for node in engine.placement.nodes)
    except TROUBLE as error:
        return [Finding("cluster", "failed", str(error), "Without --ray, worlds run on this machine.")]


async def _node(engine: ClusterEngine, node: Node, task_id: str) -> Finding:
    about = f"{node.machine.name}, with {node.machine.cpus:g} CPUs"
    remedy = "Run `curator doctor` on that node."
    try:
        checkpoint = await engine.open(task_id, node=node)
        if engine.task(task_id).is_program:
            return Finding("node", "ok", f"{about}, has the same program and tasks")
        await (await checkpoint.fork()).judge()
    except TROUBLE as error:
        return Finding("node", "failed", f"{about}: {error}", remedy)
    if node.lost:
        return Finding("node", "failed", f"{about}, was lost while it played {task_id}", remedy)
    return Finding("node", "ok", f"{about}, opened, branched and judged {task_id}")


def _data(root: Root, settings: EngineSettings) -> Finding:
    if not root.task_ids():
        raise BadInput(f"{root.data / 'tasks'} holds no task")
    splits = ", ".join(f"{split} {len(root.select(split))}" for split in root.splits()) or "no splits"
    detail = f"{len(root.task_ids())} tasks of version {root.version or '?'} ({splits})"
    if settings.root == STARTER:
        return Finding("data", "ok", f"The starter kit: {detail}", "For the official tasks: curator download DIR")
    return Finding("data", "ok", f"{root.path}: {detail}")


def _sandbox(root: Root, interpreter: Interpreter, settings: AppWorldSettings) -> Finding:
    with scratch_folder() as scratch:
        root.lay_out(scratch / "player")
        sandbox = find_sandbox(settings.sandbox, interpreter, scratch / "player", root.data)
    if sandbox.kind == "off":
        return Finding("sandbox", "warning", 'None: engine.sandbox is "off"', "Remove that setting to use one.")
    if sandbox.kind == "none":
        can_play = settings.sandbox == "auto" and settings.root == STARTER
        detail = f"None: {sandbox.lacking}. {'Only the starter actor' if can_play else 'No actor'} can play"
        return Finding("sandbox", "warning" if can_play else "failed", detail, ADVICE)
    if sandbox.landlock:
        version = sandbox.landlock["version"]
        detail = f"Actor code runs under Landlock (version {version}) and seccomp, since {sandbox.lacking}"
        return Finding("sandbox", "ok", detail)
    return Finding("sandbox", "ok", "Actor code runs in bubblewrap")


async def _world(root: Root, interpreter: Interpreter, settings: AppWorldSettings) -> Finding:
    task_id = min(root.task_ids())
    remedy = "Fetch the data again, or give the Python that it came with as --appworld-python."
    try:
        async with open_engine(root, interpreter, settings) as engine:
            checkpoint = await engine.open(task_id)
            world = await checkpoint.fork()
            output = (await world.execute(Action(_API_CALL))).output.strip()
            await world.judge()
            await checkpoint.close()
    except TROUBLE as error:
        return Finding("world", "failed", str(error), remedy)
    if not output.isdigit():
        return Finding("world", "failed", f"An API call in {task_id} gave: {output[-300:]}", remedy)
    return Finding("world", "ok", f"Opened, branched, played and judged {task_id}")


async def examine_model(chosen: Choices, settings: ModelSettings, role: str, tasks: str) -> AsyncIterator[Finding]:
    """`settings` are those of `role`. A server gets a few short requests. Weights are found, and not loaded."""
    quick = {"retry_seconds": min(settings.retry_seconds, 3), "request_timeout": min(settings.request_timeout, 120)}
    try:
        if not settings.url:
            found = (
                find_curator(chosen.read(RunSettings).curator.model_copy(update=quick), {})
                if role == "curator"
                else Model(plan_play(chosen, tasks).settings.actor.model_copy(update=quick), role)
            )
            if settings.vllm:
                async with found.open():
                    pass
            place = f"is served at {settings.vllm}" if settings.vllm else "has weights, to run in this process"
            yield Finding(role, "ok", f"{settings.name} {place}")
            return
        model = Model(settings.model_copy(update=quick | {"temperature": settings.temperature or 1.0}), role)
        async with model.open() as chat:
            first, again, other = [await _ask(chat, seed) for seed in (1, 1, 2)]
            refused: set[str] = getattr(chat, "refused", set())
            actor = plan_play(chosen, tasks).settings.actor if role == "actor" else None
            tools = (
                [own async for own in examine_tools(chat, actor)] if actor and actor.action_format == "tools" else []
            )
    except TROUBLE as error:
        key = "" if os.environ.get(settings.api_key_env) else f" {settings.api_key_env} is not set."
        remedy = (
            f"Check --{role} and --{role}-url, which usually ends in /v1.{key}"
            if settings.url
            else f"Check --{role}{f' and --{role}-vllm' if settings.vllm else ''}."
        )
        yield Finding(role, "failed", str(error), remedy)
        return
    without = f", without {', '.join(sorted(refused))}" if refused else ""
    yield Finding(role, "ok", f"{settings.name} answers at {settings.url}{without}")
    if role == "actor":
        if first != again and "seed" not in refused and await _repeats_without_cache(model.settings):
            remedy = (
                "Replay stays fair. To repeat it exactly, give --set actor.extra_body.cache_prompt=false, which has "
                "every prompt read anew."
            )
            yield Finding("seeds", "ok", "The server follows seeds, but its prompt cache changes some replies", remedy)
        else:
            yield _seeds(first, again, other, "seed" in refused)
    for finding in tools:
        yield finding


async def _ask(chat: Actor, seed: int) -> str:
    reply = await chat.reply(Request(_QUESTION, seed, _PROBE_TOKENS))
    if reply is None:
        raise Fatal("the server says that one short message does not fit its context")
    return reply.text


async def _repeats_without_cache(settings: ModelSettings) -> bool:
    """llama.cpp rounds differently when it takes a prompt from its cache."""
    uncached = settings.model_copy(update={"extra_body": settings.extra_body | {"cache_prompt": False}})
    with suppress(*TROUBLE):  # Other servers may refuse the field.
        async with Model(uncached, "actor").open() as chat:
            first, again, other = [await _ask(chat, seed) for seed in (1, 1, 2)]
        return first == again != other
    return False


def _seeds(first: str, again: str, other: str, refused: bool) -> Finding:
    if refused or first != again:
        remedy = "Replay stays fair, but is noisier and cannot be repeated. The report will say so."
        return Finding("seeds", "warning", "The server ignores seeds", remedy)
    if not first:
        return Finding("seeds", "warning", "Not known: the model only thought", "The first replay tests them.")
    if first == other:
        remedy = "Turn sampling on (see docs/how-to/endpoints.md), or the seeds of a replay repeat one branch."
        return Finding("seeds", "warning", "Two seeds gave the same reply", remedy)
    return Finding("seeds", "ok", "The same seed gave the same reply, and another seed another")


def examine_machine(devices: set[str]) -> Iterator[Finding]:
    """`devices` are those that models in this process are set to use."""
    import torch

    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    gpus = ", ".join(f"{card.name} ({card.total_memory / 2**30:.0f} GiB)" for card in cards) or "no CUDA GPU"
    detail = f"{os.cpu_count()} cores, {memory:.0f} GiB of memory, {gpus}; torch {torch.__version__}"
    if not cards and any(device.startswith("cuda") for device in devices):
        yield Finding("devices", "failed", detail, "Set the model's device to auto, or install torch with CUDA.")
    elif not cards and shutil.which("nvidia-smi"):
        yield Finding("devices", "warning", detail, "There is an NVIDIA driver. Install a torch that matches its CUDA.")
    else:
        yield Finding("devices", "ok", detail)
    cache = cache_folder()
    place: Path = next(folder for folder in (cache, *cache.parents) if folder.exists())
    free = shutil.disk_usage(place).free
    fine = free >= _LOW_DISK and os.access(place, os.W_OK)
    remedy = "" if fine else "Make room, or set CANOPY_CURATOR_CACHE to a folder that you can write."
    yield Finding("cache", "ok" if fine else "warning", f"{cache}, with {free / 2**30:.0f} GiB free", remedy)
