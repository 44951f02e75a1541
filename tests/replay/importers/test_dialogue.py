"""What holds for the logs of every harness."""

import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from replay.actions.conversation import seen_at
from replay.importers.detect import read_file
from replay.importers.trajectories import import_paths, to_trajectory
from replay.importers.transcript import Skipped
from replay.settings.schema import ActorSettings
from tests.replay.importers.shape_writers import CHATS, TRACES
from tests.replay.importers.writers import TOOL, WITH_CALLS, WITHOUT_CALLS, Reply, Talk, openai_chat, said, save

FORMATS = WITH_CALLS | WITHOUT_CALLS
TALK = Talk(
    "Be brief.",
    "Count the files.",
    [Reply("Look.", "Hm.", [("ls", "a b"), ("pwd", "/")]), Reply("Two?", user="Sure?"), Reply(calls=[("wc", "2")])],
)
_PIECES = ["é", "\n", "```", "<think>", "</think>", "Task: ", '"', "\\", "{}", "[1]", " ", "\u2028", "attachment"]
_TEXT = st.lists(st.sampled_from(_PIECES) | st.text(max_size=3), max_size=4).map("".join)


@st.composite
def talks(draw):
    """Each text has a mark of its own, so that none can pass for another."""
    numbers = itertools.count()

    def text(optional=False):
        return "" if optional and draw(st.booleans()) else f"«{next(numbers)}{draw(_TEXT)}»"

    replies = []
    for number in range(draw(st.integers(1, 4))):
        calls = [(text(), text()) for _ in range(draw(st.integers(int(number == 0), 3)))]
        replies.append(Reply(text(optional=bool(calls)), text(optional=True), calls, text(optional=bool(calls))))
    return Talk(text(), text(), replies)


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=15)
@given(talks())
def test_no_text_is_lost_moved_or_made_up(tmp_path_factory, name, talk):
    (transcript,) = read_file(save(tmp_path_factory.getbasetemp() / "log.json", FORMATS[name](talk)))
    trajectory = to_trajectory(transcript)
    assert [talk.system in m.content for m in trajectory.messages] == [True, False]
    assert trajectory.messages[1].content == trajectory.instruction == talk.task
    for step, reply in zip(trajectory.steps, talk.replies, strict=True):
        assert reply.text in step.reply and reply.thought in step.reply
        if name in WITH_CALLS:
            assert step.reply.count("«") == (reply.text + reply.thought).count("«")
            assert [(call.name, call.arguments, call.result) for call in step.calls] == [
                ("bash", {"command": command}, output) for command, output in reply.calls
            ]
            assert [message.content for message in step.followup] == [reply.user] * bool(reply.user)
        else:
            assert all(command in step.reply for command, _ in reply.calls)
            heard = [*(output for _, output in reply.calls), *[reply.user] * bool(reply.user)]
            assert [message.content for message in step.added[1:]] == heard
    assert all(len({call.id for call in step.calls}) == len(step.calls) for step in trajectory.steps if step.calls)
    assert not any(word in trajectory.model_dump_json() for word in ("REPEATED", "SECRET"))


_JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "user", "tool_use", "\ud800"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["type", "role", "text"]), inner),
    max_leaves=3,
)


def _places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _places(value[key])


@pytest.mark.parametrize("name", FORMATS | CHATS | TRACES)
@settings(max_examples=15)
@given(_JUNK, st.integers(0, 10**6))
def test_any_value_in_any_place_is_read_or_named(tmp_path_factory, name, junk, position):
    log = (FORMATS | CHATS | TRACES)[name](TALK)
    log = [*map(json.loads, log.splitlines())] if isinstance(log, str) else json.loads(json.dumps(log))
    places = list(_places(log))
    place, key = places[position % len(places)]
    place[key] = junk
    found = list(read_file(path := save(tmp_path_factory.getbasetemp() / "log.json", log)))
    assert found and all(str(path) in (p.message if isinstance(p, Skipped) else p.source) for p in found)


def test_a_folder_of_every_format_keeps_the_models_tools_and_verdicts(imported, tmp_path):
    for number, (name, write) in enumerate(FORMATS.items()):
        save(tmp_path / f"{number:02}.json", write(Talk(TALK.system, name, TALK.replies)))
    trajectories, skipped, agents = imported(tmp_path)
    found = {trajectory.instruction: trajectory for trajectory in trajectories}
    assert skipped == [] and list(found) == list(FORMATS)
    unnamed = [name for name, t in found.items() if agents[t.actor].model != "m"]
    assert unnamed == ["tau-bench", "Responses items", "OpenHands SDK"]
    for name in ("OpenAI chat", "NeMo Gym", "Anthropic", "OpenHands output", "ATIF", "Inspect"):
        assert found[name].tools == [{"type": "function", "function": TOOL}], name
    scores = {name: t.verdict.score for name, t in found.items() if t.verdict and t.failed}
    assert scores == {"OpenAI chat": 0, "tau-bench": 0.5, "NeMo Gym": 0, "OpenHands output": 0, "Inspect": 0}
    assert found["tau-bench"].task_id == "0" and found["mini-swe-agent 2"].verdict is None


@pytest.mark.parametrize("with_calls", [True, False])
@pytest.mark.parametrize("part", [{"type": "image_url", "image_url": {"url": "data:x"}}, {"type": "hologram"}])
def test_what_cannot_be_read_is_named_and_lowers_the_fidelity(imported, tmp_path, part, with_calls):
    log = openai_chat(TALK) if with_calls else {"task_id": "t", "messages": [said("user", ""), said("assistant", "A.")]}
    (whole,), _, _ = imported(save(tmp_path / "a.json", log))
    log["messages"][0]["content"] = [{"type": "text", "text": "See:"}, part]
    (trajectory,), _, _ = imported(save(tmp_path / "a.json", log))
    assert (whole.origin.fidelity, trajectory.origin.fidelity) == ("exact", "approximate")
    assert part["type"] in trajectory.origin.reason and trajectory.messages[0].content.startswith("See:")


def test_results_go_to_their_calls_in_any_order_and_a_stray_one_is_kept(imported, tmp_path):
    log = openai_chat(TALK)
    messages = log["messages"]
    messages[3:5] = [messages[4], messages[3] | {"content": [{"type": "file", "size": 3}]}]
    messages.append(said("tool", "Late.", tool_call_id="other"))
    (trajectory,), _, _ = imported(save(tmp_path / "a.json", log))
    assert [call.result for call in trajectory.steps[0].calls] == ['[{"type": "file", "size": 3}]', "/"]
    assert trajectory.steps[2].followup[0].content == "Late." and "answers no call" in trajectory.origin.reason


def test_thinking_goes_back_to_the_model_only_if_its_harness_sent_it_back(imported, tmp_path):
    replies = [
        Reply("A.", "Apart.", [("ls", "")]),
        Reply("<think>Inline.</think>\n\n", calls=[("ls", "")]),
        Reply("C."),
    ]
    (trajectory,), _, _ = imported(save(tmp_path / "a.json", openai_chat(Talk("S", "T", replies))))
    sent = [message.content for message in seen_at(trajectory, 2, ActorSettings()) if message.role == "assistant"]
    assert sent == ["A.", "<think>Inline.</think>\n\n"]


def test_a_run_with_calls_can_be_imported_again(imported, tmp_path):
    import_paths([save(tmp_path / "a.json", openai_chat(TALK))], tmp_path / "run")
    (first,), (again,) = imported(tmp_path / "a.json")[0], imported(tmp_path / "run" / "trajectories.jsonl")[0]
    assert again.model_dump(exclude={"id", "origin"}) == first.model_dump(exclude={"id", "origin"})


def test_repeats_are_counted_once(tmp_path):
    for name in "abc":
        save(tmp_path / "logs" / f"{name}.json", openai_chat(TALK) | {"task_id": "u" if name == "c" else "t"})
    result = import_paths([tmp_path / "logs"], tmp_path / "run")
    assert (result.added, result.known) == (2, 1)
    assert result.fidelity.total() == result.verdicts.total() == result.agents.total() == 2
