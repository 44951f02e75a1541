"""The files of a program. Its code is part of an identity, and a run's footprint has the other files that it names."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from replay.errors import BadInput
from replay.files import digest, file_digest
from replay.limits import MAX_PROGRAM_FILES, MAX_TEXT_FILE_BYTES
from replay.protocols import Facts
from replay.settings.engines import ProgramSettings
from replay.worlds.footprint import Footprint, Input, stamp, state_of

_CODE = re.compile(
    r".*\.(py|ipynb|[cm]?[jt]sx?|sh|bash|zsh|go|rs|rb|php|pl|lua|r|jl|java|kts?|scala|clj|cs|fs|swift|dart|exs?|erl|hs"
    r"|ml|zig|c|cc|cpp|h|hpp|jar|wasm|so|baml|j2|jinja2?|prompty?)"
    r"|makefile|dockerfile|requirements.*\.txt|(uv|poetry|yarn|cargo|gemfile)\.lock|package(-lock)?\.json|go\.sum",
    re.IGNORECASE,
)
_OTHERS_FOLDERS = ("node_modules", "__pycache__", "site-packages", "target")
_MARKS_OF_OTHERS = {
    "pyvenv.cfg",
    "conda-meta",
    "CACHEDIR.TAG",
    "trajectories.jsonl",
    "training.json",
    "mix_provenance.json",
}
_NAME = re.compile(r"""(?<![\w.-])[\w.-]*\.\w+|(?<=["'`/ ])[\w-]+(?=/)|(?<=["'`/])[\w-]+(?=["'`])""")
"""A file's name, a suffix alone, or a word that stands as a folder's would."""
_LARGEST_DATA = 64 * 2**20


class Source:
    """Which files a program reads cannot be seen in every language. So a file counts if the code names it."""

    def __init__(self, settings: ProgramSettings) -> None:
        self._root = root = Path(settings.root)
        files = [file for file in _files(root) if file != Path(settings.tasks_file)]
        named = [Path(os.path.normpath(root / word.rpartition("=")[2])) for word in settings.words if len(word) < 255]
        # A bare first word is looked for on the PATH, and an interpreter is not the program's own.
        scripts = [file for file in named if _is_text(file)]
        self._code = sorted({*filter(_is_code, files), *filter(_is_code, scripts), *_beside(scripts, root)})
        words = {word for text in (settings.command, *map(_text, self._code)) for word in _NAME.findall(text)}
        others = {*scripts, *(file for file in files if _is_named(file.relative_to(root), words))} - {*self._code}
        # An empty file may be the one to which the shell sends this command's output.
        self._data = sorted(file for file in others if 0 < file.stat().st_size <= _LARGEST_DATA)
        self._stamps = {file: stamp(str(file)) for file in (*self._code, *self._data)}
        self._digests = {file: file_digest(file) for file in self._code}
        self._inputs: list[Input] | None = None

    def facts(self) -> Facts:
        """One for each entry of the folder, so that a refusal can say what has changed."""
        groups = defaultdict[str, dict[str, str]](dict)
        for file, content in self._digests.items():
            path = Path(os.path.relpath(file, self._root))
            groups[path.parts[0]][path.as_posix()] = content
        return {f"the code in {name}": digest(group)[:16] for name, group in groups.items()}

    def read_data(self) -> None:
        """Before any program starts, since programs may write to these files."""
        states = ((str(file), state_of(file, "content", None)) for file in self._data)
        self._inputs = self._inputs or [Input(path=path, aspect="content", state=state) for path, state in states]

    def footprint(self) -> Footprint:
        """Raises `BadInput` if the code has changed since it was read."""
        touched = [file for file, before in self._stamps.items() if stamp(str(file)) != before]
        for file in touched:
            if file in self._digests and state_of(file, "content", None) != self._digests[file]:
                raise BadInput(
                    f"{file} changed while the program was played. Restore it and run the same command again, or "
                    "choose a new folder. A program that writes code must do so in CURATOR_SCRATCH."
                )
        written = sorted(str(file) for file in touched if file not in self._digests)
        inputs = [seen for seen in self._inputs or () if seen.path not in written]
        return Footprint(start=str(self._root), home=str(self._root), inputs=inputs, written=written)


def _files(root: Path) -> Iterator[Path]:
    """Without hidden folders, environments, runs and trained models."""
    count = 0
    for folder, inner, names in os.walk(root):
        if folder != str(root) and (
            _MARKS_OF_OTHERS.intersection([*inner, *names]) or {".lock", "run.json"} <= {*names}
        ):
            inner.clear()
            continue
        inner[:] = [name for name in inner if name[0] != "." and name not in _OTHERS_FOLDERS]
        if (count := count + len(names) + len(inner)) > MAX_PROGRAM_FILES:
            raise BadInput(
                f"{root} holds more than the limit of {MAX_PROGRAM_FILES:,} files. The code in a program's folder is "
                "part of its identity, so give --agent in a folder that holds little else."
            )
        files = (Path(folder, name) for name in names if name.isprintable())
        yield from (file for file in files if os.access(file, os.R_OK) and file.is_file())


def _is_code(file: Path) -> bool:
    """A program with no suffix is known by its permission to run."""
    return bool(_CODE.fullmatch(file.name)) or (not file.suffix and os.access(file, os.X_OK))


def _is_named(path: Path, words: set[str]) -> bool:
    """By its own name, by its folder's, or by a pattern such as *.md."""
    return bool(words.intersection([path.name, path.suffix, *path.parent.parts[-1:]]))


def _beside(scripts: list[Path], root: Path) -> Iterator[Path]:
    """The code that a script outside the folder names, among its neighbours."""
    for script in scripts:
        if script.suffix and not script.is_relative_to(root):
            neighbours = (
                script.with_name(word + script.suffix) for word in set(re.findall(r"\w{1,80}", _text(script)))
            )
            yield from filter(_is_text, neighbours)


def _is_text(file: Path) -> bool:
    return os.path.isfile(file) and os.access(file, os.R_OK) and "\0" not in _text(file)  # noqa: PTH113


def _text(file: Path) -> str:
    with file.open("rb") as opened:
        return opened.read(MAX_TEXT_FILE_BYTES).decode(errors="replace")
