"""Thinking, through the chat templates of real models as TRL ships them."""

from importlib.resources import files

import pytest
from transformers import AutoTokenizer

from actor_rl.samplers.chat_format import ChatFormat
from curator.training.datasets import Continuation, trl_rows
from replay.actions.tool_calls import tool_step
from replay.episode import Start
from replay.files import bundled
from replay.protocols import Task
from replay.records import Call, Message, Trajectory
from replay.settings.schema import ActorSettings

ASKED = [Message(role="user", content="Go.")]
CALL = Call(id="abcdefghi", name="refund", arguments={"order": 7}, result="ok")


@pytest.fixture(params=["qwen3", "qwen3_8", "gptoss"])
def tokenizer(request):
    tokenizer = AutoTokenizer.from_pretrained(bundled("adapters/base"))
    tokenizer.chat_template = files("trl").joinpath(f"chat_templates/{request.param}.jinja").read_text()
    return tokenizer


@pytest.mark.parametrize(
    "step",
    [
        tool_step("<think>My plan.</think>\n\n", [CALL], echo={"reasoning": "My plan."}),
        tool_step("My plan.\n</think>\n\nDone.", []),
    ],
)
def test_a_rows_thinking_is_where_the_template_wants_it(tokenizer, step):
    trajectory = Trajectory(id="t", task_id="t", actor="a", messages=ASKED, steps=[step], verdict=None)
    start = Start("t", 0, Task("t", "Go."), ASKED)
    (row,) = trl_rows(Continuation(trajectory, 0, [step]), start, ActorSettings(), "sft")
    text = tokenizer.apply_chat_template(row["prompt"] + row["completion"], tokenize=False)
    assert text.count("My plan.") == 1
    assert "analysis<|message|>My plan.<|end|>" in text or (text.count("</think>"), "<think>\nMy plan." in text) == (
        1,
        True,
    )


def test_so_is_that_of_a_reply_which_is_distilled(tokenizer):
    written = ChatFormat(tokenizer, None).write(Message(role="assistant", content="<think>My plan.</think>\n\nDone."))
    assert written.count("My plan.") == 1 and written.index("My plan.") < written.index("Done.")
    assert written.count("</think>") == (0 if "<|channel|>" in written else 1)
