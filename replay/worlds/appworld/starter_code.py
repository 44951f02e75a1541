"""The code that the starter actor has written on this machine. Where there is no sandbox, no other is run again.

A run folder can say that the starter actor made its trajectories, and hold any code.
"""

from collections.abc import Sequence

from replay.errors import BadInput
from replay.files import cache_folder, digest
from replay.records import Step
from replay.worlds.appworld.sandbox import ADVICE


class StarterCode:
    def __init__(self, lacking: str) -> None:
        """`lacking` says why there is no sandbox."""
        self._lacking = lacking
        self._file = cache_folder() / "starter-code.txt"
        self._file.parent.mkdir(parents=True, exist_ok=True)
        self._known = set(self._file.read_text().split()) if self._file.exists() else set()

    def add(self, code: str) -> None:
        if (key := _key(code)) not in self._known:
            self._known.add(key)
            with self._file.open("a") as file:
                file.write(f"{key}\n")

    def require(self, task_id: str, steps: Sequence[Step]) -> None:
        if any(_key(step.code) not in self._known for step in steps):
            raise BadInput(
                f"the stored steps of {task_id} are not known to be the starter actor's on this machine. "
                f"They run only in a sandbox, but {self._lacking}. {ADVICE}"
            )


def _key(code: str) -> str:
    return digest(code)[:32]
