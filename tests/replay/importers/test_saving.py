"""Files as people save them, and as they get damaged."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.logs import Played, write_lines
from replay.errors import BadInput
from replay.importers.detect import read_file
from replay.importers.transcript import Skipped
from replay.settings.loader import read_toml

SAVINGS = {
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 big-endian, no BOM": lambda text: text.encode("utf-16-be"),
    "blank lines around": lambda text: f"\n \n{text}\n\n".encode(),
    "no last newline": lambda text: text.rstrip().encode(),
}
LAYOUTS = {
    "blank lines between": lambda values: "\n\n".join(map(json.dumps, values)),
    "an array": json.dumps,
    "an indented array": lambda values: json.dumps(values, indent=2),
    "an array of lines": lambda values: "[\n" + ",\n".join(map(json.dumps, values)) + "\n]",
    "indented values": lambda values: "\n".join(json.dumps(value, indent=1) for value in values),
}


@pytest.fixture(scope="module")
def samples(played):
    chats = [{"task_id": f"t_{steps}", "messages": played.messages(steps)} for steps in (2, 3, 4)]
    return {"calls": played.calls(), "messages": played.messages(), "chats": chats}


def essence(trajectories):
    return [trajectory.model_dump(exclude={"origin": {"source"}}) for trajectory in trajectories]


@pytest.mark.parametrize("kind", ["calls", "messages", "chats", "markdown"])
def test_every_saving_imports_as_the_clean_file(samples, played, imported, tmp_path, kind):
    path = tmp_path / "t_1.txt"
    text = played.environment_io() if kind == "markdown" else write_lines(path, samples[kind]).read_text()
    path.write_text(text)
    clean = essence(imported(path)[0])
    variants = {name: save(text) for name, save in SAVINGS.items()}
    variants |= {name: lay(samples[kind]).encode() for name, lay in LAYOUTS.items() if kind in samples}
    for name, content in variants.items():
        path.write_bytes(content)
        trajectories, skipped, _ = imported(path)
        assert clean and essence(trajectories) == clean and not skipped, name


@pytest.mark.parametrize(
    ("kind", "line", "steps", "cause"),
    [
        ("chats", 0, [3, 4], "line 1 is not valid JSON"),
        ("chats", 2, [2, 3], "line 3 was cut off"),
        ("calls", 1, [], "line 2 is not valid JSON"),
        ("calls", 3, [3], "line 4 was cut off"),
    ],
)
def test_a_damaged_line_is_named_and_never_shifts_a_step(samples, imported, tmp_path, kind, line, steps, cause):
    lines = [json.dumps(value) for value in samples[kind]]
    lines[line] = lines[line][:90]
    (path := tmp_path / "t_1.jsonl").write_text("\n".join(lines))
    trajectories, (said,), _ = imported(path)
    assert [len(trajectory.steps) for trajectory in trajectories] == steps and said.startswith(f"{path}, {cause}")


def test_a_damaged_log_gives_way_to_the_next_best(played, imported, tmp_path):
    calls = played.write(tmp_path, "t_1") / "lm_calls.jsonl"
    calls.write_bytes(calls.read_text().encode("latin-1"))
    (trajectory,), (said,), _ = imported(tmp_path)
    assert (
        trajectory.origin.kind == "environment_io" and said == f"{calls}, line 1 is not UTF-8 text. Save it as UTF-8."
    )


def test_configs_and_task_lists_are_read_however_they_were_saved(root, tmp_path):
    path = tmp_path / "my file.txt"
    for name, save in SAVINGS.items():
        if "UTF-16" in name:  # Only logs may be.
            continue
        path.write_bytes(save('seed = 3\n[actor]\nname = "é"\n'))
        assert read_toml(path) == {"seed": 3, "actor": {"name": "é"}}, name
        for text in ("# Mine\nnotes-01_1:hard\n\nalarms-01_1\n", '["notes-01_1",\n "alarms-01_1"]\n'):
            path.write_bytes(save(text))
            assert root.select(str(path)) == ["notes-01_1", "alarms-01_1"], name
    path.write_bytes("seed = 3\n# é".encode("latin-1"))
    with pytest.raises(BadInput, match=r"my file\.txt, line 2 is not UTF-8"):
        read_toml(path)
    path.write_text("notes-01_1\nnote-01_1\n")
    with pytest.raises(BadInput, match=r"my file\.txt, line 2 lists 'note-01_1'"):
        root.select(str(path))


RULE = "-" * 76
_LINES = st.sampled_from(["```", "```python", "", RULE, "### Environment Interaction 1", "Output:", "é = 1", "# x"])
OUTPUTS = (
    st.lists(_LINES | st.text("ab `#-", max_size=5), min_size=1, max_size=8).map("\n".join).map(lambda t: f"> {t}")
)
CODES = st.lists(_LINES, max_size=6).map(lambda lines: "print('''\n" + "\n".join(lines) + "\n''')")


@given(st.lists(st.tuples(CODES, OUTPUTS), min_size=1, max_size=4), st.data())
def test_fences_and_rules_inside_code_and_outputs_are_read_back(tmp_path_factory, steps, data):
    text, path = Played("", *zip(*steps, strict=True)).environment_io(), tmp_path_factory.getbasetemp() / "io.md"
    path.write_text(text)
    *_, transcript = read_file(path)
    assert [(turn.code, turn.output) for turn in transcript.turns] == [(code, out.rstrip()) for code, out in steps]

    path.write_bytes(text.encode()[: data.draw(st.integers(0, len(text)))])
    *_, torn = read_file(path)
    whole = [] if isinstance(torn, Skipped) else torn.turns[:-1]
    assert whole == transcript.turns[: len(whole)]


_KEYS = (
    "messages role content input output choices message steps code task_id model score usage tool_calls function type"
)
_WORDS = st.sampled_from([*_KEYS.split(), "user", "assistant", "agent", "t_1", "\ud800", "```python\nf()\n```"])
_JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | _WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_WORDS, inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=120)
@given(st.sampled_from(["calls", "messages", "chats"]), _JUNK, st.data())
def test_any_value_in_any_place_is_imported_or_named(samples, imported, tmp_path_factory, kind, junk, data):
    values = place = json.loads(json.dumps(samples[kind]))
    while True:
        extra = ["model", "stop", "extra_body", "eval_result", "max_tokens", "tool_calls"]
        key = data.draw(st.sampled_from([*place, *extra] if isinstance(place, dict) else range(len(place))))
        inner = place.get(key) if isinstance(place, dict) else place[key]
        if not isinstance(inner, dict | list) or data.draw(st.integers(0, 4)) == 4:
            break
        place = inner
    place[key] = junk
    (path := tmp_path_factory.getbasetemp() / "t_1.jsonl").write_text("\n".join(map(json.dumps, values)))
    trajectories, skipped, _ = imported(path)
    assert (trajectories or skipped) and all(str(path) in said for said in skipped)


@pytest.mark.parametrize("line", [0, 1, 2])
@pytest.mark.parametrize("layout", ["lines", "an array of lines"])
def test_a_byte_of_another_encoding_costs_only_its_line(samples, imported, tmp_path, layout, line):
    text = LAYOUTS.get(layout, lambda values: "\n".join(map(json.dumps, values)))(samples["chats"])
    lines, at = text.encode().split(b"\n"), line + (layout != "lines")
    lines[at] = lines[at].replace(b"notes", b"not\xe9s")
    (path := tmp_path / "chats.jsonl").write_bytes(b"\n".join(lines))
    trajectories, skipped, _ = imported(path)
    assert [t.task_id for t in trajectories] == [f"t_{n + 2}" for n in range(3) if n != line]
    assert skipped == [f"{path}, line {at + 1} is not UTF-8 text. Save it as UTF-8."]
