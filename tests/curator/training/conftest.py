import pytest

from curator.commands.label import label_failures


@pytest.fixture(scope="package")
async def labels(job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("labels")
    tasks = "alarms-12_1,notes-08_1,notes-06_1"  # The first is a validation task.
    await label_failures(*job("label", folder, tasks=tasks, episodes=4, candidates=3, include_held_out=True))
    return folder
