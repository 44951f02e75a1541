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
_OTHERS_FOLDERS = ("node_modules", "__pycache__", "site-packages", "target", ".git", ".cache")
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
_IDENTIFIER = re.compile(r"\w+")
_SETTINGS = re.compile(r".*\.(ya?ml|toml|json[c5]?|ini|cfg|conf|env)", re.IGNORECASE)
_LARGEST_DATA = 64 * 2**20


class Source:
    """Which files a program reads cannot be seen in every language. So a file counts if it is named."""

    def __init__(self, settings: ProgramSettings) -> None:
        self._root = root = Path(settings.root)
        named = [Path(os.path.normpath(root / word.rpartition("=")[2])) for word in settings.words if len(word) < 255]
        # A bare first word is looked for on the PATH, and an interpreter is not the program's own.
        scripts = [file for file in named if _is_text(file)]
        found = _Search(root, settings.command, [*filter(_is_code, scripts), *_beside(scripts, root)], scripts)
        self._code = sorted(found.code - {Path(settings.tasks_file)})
        in_tasks = set(_NAME.findall(_text(Path(settings.tasks_file))))
        by_name = {*scripts, *(file for file in found.files if file.name in found.words or file.name in in_tasks)}
        # An empty file that only fits a pattern may be the one to which the shell sends this command's output.
        by_pattern = {f for f in found.files if _is_named(f.relative_to(root), found.words) and f.stat().st_size}
        others = (by_name | by_pattern) - found.code - {Path(settings.tasks_file)}
        self._data = sorted(file for file in others if file.stat().st_size <= _LARGEST_DATA)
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


class _Search:
    """Follows names from the code into settings files, hidden folders and linked folders, and on from there."""

    def __init__(self, root: Path, command: str, code: list[Path], scripts: list[Path]) -> None:
        self._root, self._count = root, 0
        self._entered: set[Path] = set()
        self._unopened: list[Path] = []
        """Hidden and linked folders. They count only once they are named."""
        self.files, self.code, self.words = list[Path](), set(code), set(_NAME.findall(command))
        read, identifiers, folders = set[Path](), set(_IDENTIFIER.findall(command)), [root]
        while True:
            for folder in folders:
                self._enter(folder)
            given = [*scripts, *(file for file in self.files if file.name in self.words)]
            unread = {*self.code, *(file for file in given if _SETTINGS.fullmatch(file.name))} - read
            for text in map(_text, unread):
                self.words.update(_NAME.findall(text), [".env"] if "dotenv" in text else [])
                identifiers.update(_IDENTIFIER.findall(text))
            read |= unread
            folders = [folder for folder in self._unopened if folder.name in self.words or folder.name in identifiers]
            self._unopened = [folder for folder in self._unopened if folder not in folders]
            if not folders and not unread:
                return

    def _enter(self, top: Path) -> None:
        """Without environments, runs and trained models. Code in a hidden folder is often a cache, so it is data."""
        is_hidden = any(part[0] == "." for part in top.relative_to(self._root).parts)
        for folder, inner, names in os.walk(top):
            is_others = _MARKS_OF_OTHERS.intersection([*inner, *names]) or {".lock", "run.json"} <= {*names}
            if (real := Path(folder).resolve()) in self._entered or (is_others and folder != str(self._root)):
                inner.clear()
                continue
            self._entered.add(real)
            folders = [Path(folder, name) for name in sorted(inner) if name not in _OTHERS_FOLDERS]
            inner[:] = [one.name for one in folders if one.name[0] != "." and not one.is_symlink()]
            self._unopened += [one for one in folders if one.name[0] == "." or one.is_symlink()]
            self._count += len(names) + len(inner)
            if self._count > MAX_PROGRAM_FILES:
                raise BadInput(
                    f"{self._root} holds more than the limit of {MAX_PROGRAM_FILES:,} files. The code in a program's "
                    "folder is part of its identity, so give --agent in a folder that holds little else."
                )
            files = [Path(folder, name) for name in names if name.isprintable()]
            files = [file for file in files if os.access(file, os.R_OK) and file.is_file()]
            self.files += files
            self.code.update(() if is_hidden else filter(_is_code, files))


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
