"""Finding a model's files, in a folder or on the hub, without importing torch."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from replay.errors import BadInput
from replay.files import locate, portable_path, read_text, tree_digest
from replay.protocols import Facts

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_PATTERNS = ("*.safetensors", "*.json", "*.jinja", "*.model", "*.txt")


@dataclass(frozen=True)
class Weights:
    """A whole model, or a PEFT adapter on `base`."""

    name: str
    folder: Path
    revision: str | None
    """The commit, for a model from the hub."""
    base: "Weights | None"

    def facts(self, section: str) -> Facts:
        """A folder counts by its content, so that it can be moved."""
        if self.revision:
            model = f"{self.name}@{self.revision}"
        else:
            files = {file for pattern in _PATTERNS for file in self.folder.glob(pattern)}
            model = tree_digest(self.folder, (file for file in files if "provenance" not in file.name))
        return {f"{section}.model": model} | (self.base.facts(f"{section}.base") if self.base else {})


def find_weights(name: str, revision: str = "") -> Weights:
    folder, commit = locate(name), None
    if not folder.is_dir():
        if not _HUB_ID.fullmatch(name) or folder.exists() or ("/" in name and locate(Path(name).parent).is_dir()):
            raise BadInput(f"the model {name} is not a folder")
        folder = _download(name, revision)
        commit = folder.name
    base = None
    if (folder / "adapter_config.json").is_file():
        try:
            config = json.loads(read_text(folder / "adapter_config.json"))
            base_name, base_revision = str(config["base_model_name_or_path"]), config.get("revision") or ""
        except (ValueError, KeyError, TypeError) as error:
            raise BadInput(f"{folder / 'adapter_config.json'} does not name its base model") from error
        base = find_weights(base_name, base_revision)
    elif not (folder / "config.json").is_file():
        raise BadInput(f"{name} holds no model: it has neither config.json nor adapter_config.json")
    if not any(folder.glob("*.safetensors")):
        raise BadInput(f"{name} holds no weights in safetensors format")
    return Weights(portable_path(name), folder, commit, base)


def _download(name: str, revision: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(
            snapshot_download(name, revision=revision or None, allow_patterns=list(_PATTERNS), ignore_patterns="*/*")
        )
    except Exception as error:  # The hub client raises its own, its HTTP library's and the system's errors.
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise BadInput(f"the model {name} is not a folder, and the hub did not give it: {cause}") from error
