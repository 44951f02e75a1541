"""Finding a model's files, in a folder or on the hub, without importing torch."""

import functools
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from replay.errors import BadInput
from replay.files import locate, portable_path, read_text, tree_digest
from replay.protocols import Facts

_HUB_ID = re.compile(r"(?P<repository>\w[\w.-]*(/\w[\w.-]*)?)(?P<subfolder>(/\w[\w.-]*)*/?)")
_SMALL_FILES = ("*.json", "*.jinja", "*.model", "*.txt")
_PATTERNS = ("*.safetensors", *_SMALL_FILES)


@dataclass(frozen=True)
class Weights:
    """A whole model, or a PEFT adapter on `base`."""

    name: str
    folder: Path
    revision: str | None
    """The commit, for a model from the hub."""
    base: "Weights | None"

    @property
    def commit(self) -> str | None:
        """Also for a folder that the hub's client downloaded, into its cache or elsewhere."""
        if self.revision:
            return self.revision
        if (folder := self.folder.resolve()).parent.name == "snapshots":
            return folder.name
        notes = folder.glob(".cache/huggingface/download/*.safetensors.metadata")
        commits = {read_text(note).partition("\n")[0] for note in notes}
        return commits.pop() if len(commits) == 1 else None

    def fetch(self) -> Path:
        """`folder`, with the tensors in it. Those of a hub model are not downloaded until they are needed."""
        if self.revision and (hub := _HUB_ID.fullmatch(self.name)):
            _download(hub["repository"], hub["subfolder"].strip("/"), self.revision, _PATTERNS)
        if not any(self.folder.glob("*.safetensors")):
            raise BadInput(f"{self.name} holds no weights in safetensors format")
        return self.folder

    def facts(self, section: str) -> Facts:
        """A folder counts by its content, so that it can be moved."""
        if self.revision:
            model = f"{self.name}@{self.revision}"
        else:
            files = {file for pattern in _PATTERNS for file in self.folder.glob(pattern)}
            model = tree_digest(self.folder, (file for file in files if "provenance" not in file.name))
        return {f"{section}.model": model} | (self.base.facts(f"{section}.base") if self.base else {})


@contextmanager
def explained(weights: Weights) -> Iterator[None]:
    """For loading them. Torch, transformers, PEFT and safetensors each have errors of their own."""
    try:
        yield
    except BadInput:
        raise
    except Exception as error:
        raise BadInput(f"cannot load {weights.name}: {first_line(error)}") from error


def chat_template(weights: Weights) -> str:
    """The text of the file that holds it. An adapter may bring its own."""
    folders = (own.folder for own in (weights, weights.base) if own)
    files = (folder / name for folder in folders for name in ("chat_template.jinja", "tokenizer_config.json"))
    file = next((file for file in files if file.is_file()), None)
    if file is None or file.suffix == ".jinja":
        return read_text(file) if file else ""
    with explained(weights):
        return str(json.loads(file.read_bytes()).get("chat_template", ""))


def first_line(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0]


def find_folder(name: str, revision: str = "") -> tuple[Path, str | None]:
    """A folder, or a hub id with an optional subfolder, as `owner/repository/subfolder`. The latter has a commit."""
    folder, hub = locate(name), _HUB_ID.fullmatch(name)
    if folder.is_dir():
        return folder, None
    if not hub or folder.exists() or ("/" in name and locate(Path(name).parts[0]).is_dir()):
        raise BadInput(f"the model {name} is not a folder")
    subfolder = hub["subfolder"].strip("/")
    snapshot = _download(hub["repository"], subfolder, revision, _SMALL_FILES)
    if not (snapshot / subfolder).is_dir():
        raise BadInput(f"{hub['repository']} has no model in a subfolder {subfolder}")
    return snapshot / subfolder, snapshot.name


def find_weights(name: str, revision: str = "", base: Weights | None = None) -> Weights:
    """`base` takes the place of the one that an adapter names."""
    folder, commit = find_folder(name, revision)
    if (folder / "adapter_config.json").is_file():
        base = base or _find_base(folder)
    elif not (folder / "config.json").is_file():
        advice = f". Training leaves its result in {Path(name, 'final')}: give that." * (folder / "final").is_dir()
        raise BadInput(f"{name} holds no model: it has neither config.json nor adapter_config.json{advice}")
    elif base:
        raise BadInput(f"{name} is a whole model, not an adapter, so it takes no base")
    weights = Weights(portable_path(name), folder, commit, base)
    if not commit:
        weights.fetch()
    return weights


def named_base(folder: Path) -> tuple[str, str]:
    """The name and the revision in an adapter's config."""
    path = folder / "adapter_config.json"
    try:
        config = json.loads(read_text(path))
        return str(config["base_model_name_or_path"]), config.get("revision") or ""
    except (ValueError, KeyError, TypeError) as error:
        raise BadInput(f"{path} does not name its base model") from error


def _find_base(folder: Path) -> Weights:
    name, revision = named_base(folder)
    # A released adapter names its base from the root of its release, wherever that has been put.
    roots = (above.parent for above in folder.absolute().parents if (above.name,) == Path(name).parts[:1])
    beside = (root / name for root in roots if (root / name / "config.json").is_file())
    try:
        return find_weights(str(next(beside, name)), revision)
    except BadInput as error:
        raise BadInput(f"the base that {folder / 'adapter_config.json'} names cannot be used: {error}") from error


@functools.cache
def _download(repository: str, subfolder: str, revision: str, patterns: tuple[str, ...]) -> Path:
    from huggingface_hub import snapshot_download

    wanted = [f"{subfolder}/{pattern}".lstrip("/") for pattern in patterns]
    # A pattern also matches inside subfolders. Their small files show whether they are a curator's parts.
    unwanted = f"{subfolder}/*/{'*' if patterns == _PATTERNS else '*/*'}".lstrip("/")
    try:
        return Path(
            snapshot_download(repository, revision=revision or None, allow_patterns=wanted, ignore_patterns=unwanted)
        )
    except Exception as error:  # The hub client raises its own, its HTTP library's and the system's errors.
        cause = first_line(error)
        raise BadInput(f"the model {repository} is not a folder, and the hub did not give it: {cause}") from error
