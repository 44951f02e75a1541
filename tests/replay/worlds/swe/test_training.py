import pytest

import curator


@pytest.mark.slow
def test_training_offers_the_tool_that_collecting_does(task_file, instances, tmp_path, monkeypatch):
    offered = []

    async def run_canopy(config, model, engine, *_):
        offered.extend(tool["function"]["name"] for tool in engine.task(instances[0].instance_id).tools)

    monkeypatch.setattr("curator.training.actor.run_canopy", run_canopy)
    settings = {"actor.name": "adapters/actor", "actor.action_format": "shell_tool", "include_held_out": True}
    curator.train_actor(out=tmp_path, world="swe", settings=settings | {"train.tasks": str(task_file)})
    assert offered == ["bash"]
