from curator.plan.choices import Choices
from curator.plan.configs import plan_of
from curator.plan.resolver import RunSettings
from replay.settings.prompts import Prompt


def test_a_tool_worlds_curator_prompts_are_shown_before_a_curator_is_named():
    lines = plan_of(Choices.of({"engine": {"world": "shop.py:Shop"}}), RunSettings).sources
    assert ("curator.selector_prompt", "prompts/curator/selector_v1.txt", "the world") in lines


def test_a_task_may_have_a_key_of_any_name():
    assert "Go." in Prompt("prompts/actor/tools_v1.txt").render(instruction="Go.", self="a link")
