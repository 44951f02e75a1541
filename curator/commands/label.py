"""Have a teacher repair failures, and replay its repairs into labels."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from functools import partial
from pathlib import Path

from curator.commands.check import check_before_paying
from curator.commands.scripts import is_script, script_of
from curator.curators.from_settings import CuratorModel
from curator.curators.plugins import OWN, FileCurator, OwnCurator
from curator.curators.protocol import APPWORLD_PROMPTS, CuratorSettings
from curator.plan.resolver import Plan, curator_in
from curator.session.actor_setup import ActorSetup
from curator.session.session import Session
from curator.starter.teacher import ScriptedTeacher
from curator.training.label_files import Manifest
from curator.training.labelling import TEACHER_TEMPERATURE, LabelConfig, Teacher, label
from replay.worlds.splits import training_tasks, untrainable_tasks


async def label_failures(plan: Plan[LabelConfig], session: Session) -> tuple[Manifest, list[str]]:
    """Also returns why work was quarantined."""
    config, setup = plan.settings, ActorSetup(plan)
    task_ids = training_tasks(setup.tasks, config.tasks, include_held_out=config.include_held_out)
    scenarios = {task_id: setup.tasks.scenario(task_id) for task_id in task_ids}
    # For a trainer on a machine that lacks the world.
    held_out = untrainable_tasks(setup.tasks) if config.include_held_out else ()
    model = (script_of if is_script(config.teacher) else _sampled)(config.teacher, setup)
    learner = config.student and _sampled(config.student, setup)
    with session.write_run(Path(config.out)) as run:
        setup.bind(run)
        async with (
            session.replayer(setup, run) as replayer,
            _teacher(model, config.seed) as teacher,
            _teacher(learner, config.seed) if learner else nullcontext() as student,
        ):
            check = partial(check_before_paying, run, config, progress=session.progress)
            return await label(replayer, teacher, config, scenarios, session.progress, student, held_out, check)


def as_teacher(settings: CuratorSettings) -> CuratorSettings:
    """It samples, unless it is given a temperature."""
    given = "temperature" in settings.model_fields_set
    return settings if given else settings.model_copy(update={"temperature": TEACHER_TEMPERATURE})


def _sampled(settings: CuratorSettings, setup: ActorSetup) -> CuratorModel:
    setup.warn_if_out_of_depth(model := curator_in(setup.settings.engine, as_teacher(settings)))
    return model


@asynccontextmanager
async def _teacher(model: CuratorModel | OwnCurator, seed: int) -> AsyncIterator[Teacher]:
    async with model.open() as curator:
        if isinstance(model, OwnCurator) and not isinstance(model, FileCurator):
            name = ScriptedTeacher.name
            settings = CuratorSettings.model_validate({"name": name, **APPWORLD_PROMPTS})
            yield Teacher(name, curator, {"teacher": name, "seed": seed}, settings)
        else:
            yield Teacher(model.settings.name.removeprefix(OWN), curator, model.facts(), model.settings)
