"""The Python that has AppWorld: the user's own, or one that is created in the cache on first use."""

import json
import os
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from replay.errors import BadInput
from replay.files import expand, file_digest
from replay.worlds.environments import cached_environment

WORKER = Path(__file__).resolve().with_name("worker")
TEMPORARY = "tmp"
"""The folder in a worker's home where SQLite may spill a large sort."""
TESTED_VERSION = "0.1.3.post1"
_REQUIREMENTS = Path(__file__).with_name("requirements.txt")
_PROBE = """
import ast, importlib.metadata, importlib.util, json, os, sys
package = os.path.dirname(importlib.util.find_spec("appworld").origin)
constants = os.path.join(package, "common", "constants.py")
source = open(constants, encoding="utf-8").read() if os.path.exists(constants) else ""
values = {}  # From 0.2 on, DB_VERSION is the name of another constant.
for line in ast.parse(source).body:
    if isinstance(line, (ast.Assign, ast.AnnAssign)):
        value = values.get(line.value.id) if isinstance(line.value, ast.Name) else getattr(line.value, "value", None)
        values[ast.unparse(line.targets[0] if isinstance(line, ast.Assign) else line.target)] = value
data = values.get("DB_VERSION")
print(json.dumps({
    "data_version": data if isinstance(data, str) else "",
    "version": importlib.metadata.version("appworld"),
    "unpacked": os.path.exists(os.path.join(package, "apps", "admin", "models.py")),
    "folders": [sys.prefix, sys.base_prefix, package, *sys.path],
}))
"""


@dataclass(frozen=True)
class Interpreter:
    executable: Path
    version: str
    """AppWorld's version."""
    folders: tuple[Path, ...]
    """All that it needs to read in order to run."""
    data_version: str = ""
    """The only version of the data that it accepts."""

    def command(self, *arguments: str) -> list[str]:
        return [str(self.executable), "-s", "-B", str(WORKER / "__main__.py"), *arguments]

    def environment(self, home: Path) -> dict[str, str]:
        """A worker's whole environment: nothing of the user's gets in but where their shared libraries are."""
        libraries = {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
        return libraries | {
            # AppWorld takes any path that holds "memory" for an in-memory database, so it gets a relative one.
            "APPWORLD_ROOT": ".",
            "HOME": str(home),
            "TMPDIR": str(home),
            "SQLITE_TMPDIR": str(home / TEMPORARY),
            "LANG": "C.UTF-8",
            "TZ": "UTC",
            "PYTHONUTF8": "1",
            "PYTHONHASHSEED": "0",
            "PYTHON_DOTENV_DISABLED": "1",
            # Otherwise each thread reserves 64 MB of address space, which counts against the memory cap.
            "MALLOC_ARENA_MAX": "1",
        }


def find_interpreter(chosen: str = "") -> Interpreter:
    if not chosen:
        return _probe(_managed())
    executable = shutil.which(expand(chosen))
    if executable is None:
        raise BadInput(f"--appworld-python: {chosen} is not an executable file")
    return _probe(Path(executable).absolute())


def _probe(executable: Path) -> Interpreter:
    advice = f"{executable} -m pip install appworld=={TESTED_VERSION} && {executable} -m appworld.cli install"
    try:
        done = subprocess.run([executable, "-I", "-c", _PROBE], capture_output=True, check=True, timeout=120)
        found = json.loads(done.stdout)
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        raise BadInput(f"{executable} is not a Python that has AppWorld. Install it with: {advice}") from error
    if not found["unpacked"]:
        raise BadInput(f"{executable} has AppWorld, but its apps are not unpacked. Run: {advice}")
    folders = dict.fromkeys(Path(folder) for folder in found["folders"] if Path(folder).exists())
    return Interpreter(executable, found["version"], tuple(folders), found["data_version"])


def _managed() -> Path:
    def steps(python: Path) -> Iterator[list[str | Path]]:
        yield [python, "-I", "-m", "pip", "install", "--quiet", "-r", _REQUIREMENTS]
        yield [python, "-I", "-m", "appworld.cli", "install"]
        # Workers never write bytecode, so the apps that were just unpacked are compiled here.
        yield [python, "-I", "-m", "compileall", "-q", *python.parents[1].glob("lib/*/site-packages/appworld")]

    advice = "Run the command again, or name a Python that has it with --appworld-python."
    return cached_environment("AppWorld", file_digest(_REQUIREMENTS)[:8], steps, advice)
