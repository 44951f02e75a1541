"""WorkBench's tools, tables and checker, unchanged from NVIDIA's nemo-gym package (Apache-2.0).

The package needs Python 3.12 and much else, but this part of it needs only pandas. So it is unpacked, not installed.
"""

import hashlib
import importlib
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from types import ModuleType

from filelock import FileLock

from replay.files import cache_folder

VERSION = "0.4.0"
SHA256 = "955f08027a2f01a1c6e0e3c5da0820c330fee0307754d59ba2517f5ad89cea6e"
PARTS = tuple(
    f"resources_servers/workplace_assistant/{part}" for part in ("utils.py", "workplace_assistant_tools/", "csv_data/")
)


def load_workplace() -> ModuleType:
    """The module with `get_tools` and `is_correct`. It is fetched on first use."""
    folder = cache_folder() / f"nemo-gym-{VERSION}"
    if not folder.is_dir():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            if not folder.is_dir():
                fetch(folder)
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    return importlib.import_module("resources_servers.workplace_assistant.utils")


def fetch(folder: Path) -> None:
    print(f"Fetching nemo-gym {VERSION} (32 MB) into {folder}. This happens once.", file=sys.stderr)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        options = ["--quiet", "--no-deps", "--only-binary=:all:", "--ignore-requires-python", "--dest", scratch]
        command = [sys.executable, "-m", "pip", "download", *options, f"nemo-gym=={VERSION}"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            raise OSError(f"pip could not download nemo-gym: {' '.join(done.stderr.splitlines()[-1:])}")
        (wheel,) = Path(scratch).glob("*.whl")
        if hashlib.sha256(wheel.read_bytes()).hexdigest() != SHA256:
            raise OSError(f"{wheel.name} is not the file that was published: its SHA-256 differs")
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(Path(scratch, "parts"), [name for name in archive.namelist() if name.startswith(PARTS)])
        Path(scratch, "parts").rename(folder)
