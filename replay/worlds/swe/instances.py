"""Tasks in the schema of SWE-bench, SWE-bench Pro or SWE-rebench, from JSONL, JSON, CSV, Parquet or the hub."""

import ast
import json
import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from replay.errors import BadInput
from replay.files import expand
from replay.protocols import Task
from replay.store.json_documents import read_values

log = logging.getLogger(__name__)

SUFFIXES = (".jsonl", ".json", ".parquet", ".csv")
HUB_ID = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(:(?P<split>\w+))?")
TREE = "/testbed"
_TIERS = {"<15 min fix": 1, "15 min - 1 hour": 2, "1-4 hours": 3, ">4 hours": 4}
_PRO_IMAGES = "jefzda/sweap-images"


def _decoded(value: Any) -> Any:
    """SWE-bench stores a list as JSON text, and Pro as a Python literal."""
    if not isinstance(value, str):
        return value
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(value.strip())
    raise ValueError("it is text, but neither JSON nor a Python literal")


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    """A table gives every row the columns that only some have."""
    return {key: value for key, value in fields.items() if value is not None}


Tests = Annotated[list[str], BeforeValidator(_decoded)]
Commands = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


class InstallConfig(BaseModel):
    """SWE-rebench's `install_config`."""

    test_cmd: Commands
    install: Commands = []
    eval_commands: Commands = []
    log_parser: str = ""
    is_v2: bool = False

    @model_validator(mode="before")
    @classmethod
    def _with_version(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Only V2 names a base image, and has a list of install commands."""
        own = _without_nulls(fields)
        return {"is_v2": bool({"base_image_name", "image_name"} & set(own)) or type(own.get("install")) is list} | own


class ProColumns(BaseModel):
    """What SWE-bench Pro adds to a task."""

    selected_test_files_to_run: Tests
    before_repo_set_cmd: str = ""
    """Its last line takes the hidden tests from a later commit."""
    requirements: str = ""
    interface: str = ""


class Instance(BaseModel):
    model_config = ConfigDict(frozen=True)

    instance_id: str = Field(pattern=r"^[^\s,]+$")
    repo: str = Field(min_length=1)
    base_commit: str = Field(pattern=r"^[^-\s]\S*$")
    problem_statement: str = Field(min_length=1)
    test_patch: str
    FAIL_TO_PASS: Tests = Field(min_length=1)
    PASS_TO_PASS: Tests
    patch: str = ""
    """The gold patch."""

    test_cmd: str = ""
    eval_script: str = ""
    log_parser: str = ""
    eval_type: Literal["", "pass_and_fail", "fail_only"] = ""
    image: str = ""
    version: str | float = ""
    difficulty: int | str = Field(default=0, union_mode="left_to_right")
    split: str = ""
    checkout: Path | None = None
    """Where `repo` is, if it is a folder of this machine and the task names no image."""
    harness: Path | None = None
    """The folder that `engine.harness` names."""

    workdir: str = TREE
    """Where the repository is in the image."""
    image_name: str = ""
    """The name under which the data set publishes the image."""
    install_config: InstallConfig | None = None
    pro: ProColumns | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_any_data_set(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        row = _without_nulls(fields)
        implied = {name: row[name.lower()] for name in ("FAIL_TO_PASS", "PASS_TO_PASS") if name.lower() in row}
        config = _decoded(row.pop("install_config", None) or None)
        if isinstance(config, dict) and config.get("test_cmd"):
            row["install_config"] = config = InstallConfig.model_validate(config)
            if config.is_v2:
                implied["workdir"] = "/" + str(row.get("repo")).rpartition("/")[2]
        if "selected_test_files_to_run" in row:
            tag = row.get("dockerhub_tag") or row.get("instance_id")
            implied |= {"pro": dict(row), "workdir": "/app", "image_name": f"{_PRO_IMAGES}:{tag}"}
        elif row.get("docker_image"):
            implied["image_name"] = row["docker_image"]
        return implied | {key: value for key, value in row.items() if value != "" or key not in implied}

    @property
    def tests(self) -> list[str]:
        return [*self.FAIL_TO_PASS, *self.PASS_TO_PASS]

    @property
    def parser(self) -> str:
        return self.log_parser or (self.install_config.log_parser if self.install_config else "")

    @property
    def instruction(self) -> str:
        """Pro's tests rely on names that only its requirements and interface give."""
        added = {"Requirements": self.pro.requirements, "New interfaces": self.pro.interface} if self.pro else {}
        return "\n\n".join([self.problem_statement, *(f"{title}:\n{text}" for title, text in added.items() if text)])

    @property
    def scenario(self) -> str:
        return self.checkout.name if self.checkout else self.repo

    @property
    def tier(self) -> int:
        """0 where the data does not say. The words are those of SWE-bench Verified."""
        return self.difficulty if isinstance(self.difficulty, int) else _TIERS.get(self.difficulty, 0)

    def as_task(self) -> Task:
        """Its answers are the longer lines that the gold patch adds. A hint that spells one out gives the fix away."""
        added = (line[1:].strip() for line in self.patch.splitlines() if line[:1] == "+" != line[1:2])
        answers = [line for line in added if len(line) >= 20]
        return Task(self.instance_id, self.instruction, {"repo": self.scenario}, self.scenario, answers=answers)


def read_instances(source: str, harness: Path | None = None) -> dict[str, Instance]:
    """A bad row of a file is refused. One of the hub is left out with a warning, since the user cannot mend it."""
    path, instances, problems = expand(source), dict[str, Instance](), []
    folder = path.parent if path.is_file() else None
    for where, fields in _rows(source, path):
        try:
            instance = _placed(Instance.model_validate(fields), folder).model_copy(update={"harness": harness})
        except ValidationError as error:
            problem = error.errors()[0]
            field = ".".join(map(str, problem["loc"])) or "the row"
            problems.append(f"{where} is not a task in SWE-bench's schema: {field}: {problem['msg']}")
            if folder:
                raise BadInput(problems[0]) from error
            continue
        if instances.setdefault(instance.instance_id, instance) != instance:
            raise BadInput(f"{where} gives a second, different task the id {instance.instance_id}")
    if not instances:
        raise BadInput(problems[0] if problems else f"{source} holds no task")
    if problems:
        log.warning("%d row(s) are left out, and %d tasks remain. %s", len(problems), len(instances), problems[0])
    return instances


def _placed(instance: Instance, folder: Path | None) -> Instance:
    """Only a file of the user's may point at this machine's folders. Its paths count from where it is."""
    if folder is None:
        return instance.model_copy(update={"checkout": None})
    repo, archive = (folder / expand(name) for name in (instance.repo, instance.image))
    local = not instance.image and (repo.is_dir() or instance.repo.startswith(("/", ".", "~")))
    image = str(archive.resolve()) if instance.image and archive.exists() else instance.image
    on_this_machine = {"checkout": repo.resolve(), "workdir": TREE} if local else {"checkout": None}
    return instance.model_copy(update={**on_this_machine, "image": image})


def _rows(source: str, path: Path) -> Iterator[tuple[str, Any]]:
    if path.is_file() and path.suffix not in (".parquet", ".csv"):
        yield from read_values(path)
        return
    hub = HUB_ID.fullmatch(source)
    if not path.is_file() and (path.suffix in SUFFIXES or not hub):
        raise BadInput(f"the tasks {source} are neither a file nor a data set of the hub, such as owner/name:split")
    try:
        if hub and not path.is_file():
            import datasets

            rows = datasets.load_dataset(hub["name"], split=hub["split"] or "test").to_list()
        elif path.suffix == ".csv":
            import pandas

            rows = pandas.read_csv(path, dtype=str, keep_default_na=False).to_dict("records")
        else:
            import pyarrow.parquet

            rows = pyarrow.parquet.read_table(path).to_pylist()
    except Exception as error:  # Arrow, the hub client and its HTTP library each have errors of their own.
        raise BadInput(f"cannot read the tasks {source}: {str(error).strip().partition(chr(10))[0]}") from error
    yield from ((f"{source}, row {number}", row) for number, row in enumerate(rows, start=1))
