"""What the manual and the README show exists, and is valid."""

import ast
import itertools
import re
import tomllib

import pytest
import typer
from pydantic import ValidationError

import curator
from curator.cli.main import app
from docs.hooks.reference import SCHEMAS
from replay.files import bundled
from replay.settings.engines import ENGINES, with_agent_as_engine
from replay.settings.loader import merge, nest, read_toml
from tests.docs.pages import PAGES, ROOT, block_commands, blocks, span_commands, spans

FOLDERS = "replay|actor_rl|curator|adapters|benchmarks|configs|docs|examples|prompts|results|tests"
IN_OTHER_REPOSITORIES = {"tests/test_refund.py", "results/2025-11-12-harmony-fixes"}
ANY_SCHEMA = list(SCHEMAS.values())
COMMANDS = typer.main.get_command(app)


def is_placeholder(word):
    return word.isupper() or "…" in word


def errors_in(table, schema):
    try:
        schema.model_validate(table)
    except ValidationError as error:
        return [own for own in error.errors() if own["type"] != "missing"]
    return []


def is_setting(key, schemas):
    def is_unknown(schema):
        return any(own["type"] == "extra_forbidden" for own in errors_in(nest({key: ""}), schema))

    if key.startswith(("engine.", "agent.")):  # Validation passes over the keys of other worlds.
        return any(key.split(".")[1] in own.model_fields for own in ENGINES.values())
    return not all(map(is_unknown, schemas))


def check_command(words, *, whole, command=COMMANDS, names=()):
    """A command within a sentence need not be `whole`, and may name several, as in `train sft|dpo`."""
    if hasattr(command, "commands") and words and not words[0].startswith("-"):
        for name in [] if is_placeholder(words[0]) else words[0].split("|"):
            if name not in command.commands:
                yield f"there is no command {name}"
            else:
                yield from check_command(words[1:], whole=whole, command=command.commands[name], names=(*names, name))
        return
    options = {flag: own for own in command.params if own.param_type_name == "option" for flag in own.opts}
    given, positional, rest = [], [], iter(words)
    for word in rest:
        flag, equals, value = word.partition("=")
        if word == "--help":
            return
        if not word.startswith("--"):
            positional.append(word)
        elif flag not in options:
            yield f"there is no flag {flag}"
        else:
            given.append((options[flag], value if equals or options[flag].is_flag else next(rest, None)))
    if whole:
        yield from check_completeness(command, given, positional)
    schemas = schemas_of(names)
    for key in (value.partition("=")[0] for own, value in given if own.name == "overrides" and value):
        if not is_placeholder(key) and not is_setting(key, schemas):
            yield f"there is no setting {key}"
    for word in words:
        shipped = word.startswith("configs/") and word.endswith(".toml")
        if shipped and all(errors_in(read_toml(bundled(word)), schema) for schema in schemas):
            yield f"{word} is not a config of this command"


def check_completeness(command, given, positional):
    arguments = [own for own in command.params if own.param_type_name == "argument"]
    present = [*(own for own, value in given if value is not None), *arguments[: len(positional)]]
    expected = [*(own for own in command.params if own.required), *(own for own, _ in given)]
    yield from (f"{own.name} is missing" for own in dict.fromkeys(expected) if own not in present)
    if len(positional) > len(arguments) and all(own.nargs == 1 for own in arguments):
        yield f"{positional[-1]} is one argument too many"


def schemas_of(names):
    if names[:1] in (("config",), ("doctor",)):
        return ANY_SCHEMA
    return [SCHEMAS.get(" ".join(names)) or SCHEMAS.get("".join(names[:1]), SCHEMAS["collect"])]


def command_problems(text):
    for commands, whole in ((block_commands(text), True), (span_commands(text), False)):
        for words in commands:
            yield from (f"curator {' '.join(words)}: {problem}" for problem in check_command(words, whole=whole))


def setting_problems(text):
    for span in spans(text):
        named = re.fullmatch(
            r"(?:--set '?([\w.]+)=.*|((?:actor|agent|curator|engine|train|eval|node)\.[\w.]+)(?: = .*)?)", span
        )
        key = named and (named[1] or named[2])
        if not key or is_placeholder(key) or key.endswith((".toml", ".py", ".json", ".")):
            continue
        if key.removeprefix("curator.").split(".")[0] not in [*curator.__all__, "__all__"] and not is_setting(
            key, ANY_SCHEMA
        ):
            yield f"there is no setting {key}"


def toml_problems(text):
    for block in blocks(text, "toml"):
        table = with_agent_as_engine(tomllib.loads(block))
        table = merge(read_toml(bundled(table.pop("extends"))) if "extends" in table else {}, table)
        closest = min((errors_in(table, schema) for schema in ANY_SCHEMA), key=len)
        yield from (f"{'.'.join(map(str, own['loc']))}: {own['msg']}" for own in closest)


def python_problems(text):
    for node in itertools.chain.from_iterable(ast.walk(ast.parse(block)) for block in blocks(text, "python")):
        used = []
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "curator":
            used = [node.attr]
        elif isinstance(node, ast.ImportFrom) and node.module == "curator":
            used = [alias.name for alias in node.names]
        yield from (f"curator.{name} is not in the API" for name in used if name not in curator.__all__)


def path_problems(text):
    for path in re.findall(rf"(?<![\w/.~-])(?:{FOLDERS})/[\w./*-]*", text):
        if path.rstrip("./") not in IN_OTHER_REPOSITORIES and not any(ROOT.glob(path.rstrip("./"))):
            yield f"{path} does not exist"


def problems(text):
    checks = command_problems, setting_problems, toml_problems, python_problems, path_problems
    return [problem for check in checks for problem in check(text)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_page_shows_only_what_exists(page):
    found = problems(page.read_text())
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("```sh\ncurator mend runs/a\n```", "no command mend"),
        ("Try `curator train sft|ppo`.", "no command ppo"),
        ("```console\n$ curator show runs/a \\\n    --colour\n```", "no flag --colour"),
        ("```sh\ncurator collect --tasks dev\n```", "out is missing"),
        ("```sh\ncurator show runs/a runs/b\n```", "one argument too many"),
        ("```sh\ncurator repair runs/a --set train.steps=3\n```", "no setting train.steps"),
        ("```sh\ncurator label configs/starter/sft.toml\n```", "not a config of this command"),
        ("Raise `engine.patience`.", "no setting engine.patience"),
        ("```toml\n[actor]\nmax_turns = 0\n```", "actor.max_turns"),
        ("```python\ncurator.mend()\n```", "not in the API"),
        ("See `replay/nowhere.py`.", "does not exist"),
    ],
)
def test_each_kind_of_mistake_is_found(text, problem):
    (found,) = problems(text)
    assert problem in found
