"""One task's untouched repository and programs: it runs commands on copies, reads their patches, and judges those."""

import asyncio
import re
import shlex
import shutil
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from replay.errors import Fault, TaskFault
from replay.files import cache_folder, expand
from replay.protocols import Killed
from replay.records import FAILED, Verdict
from replay.settings.engines import SweSettings
from replay.worlds.swe import trees
from replay.worlds.swe.containers import ContainerImage
from replay.worlds.swe.grading import grade, read_log, shows_the_bug, withheld
from replay.worlds.swe.harnesses import needs_harness, require_harness
from replay.worlds.swe.images import Image, find_archive, image_name, unpack
from replay.worlds.swe.instances import TREE, Instance
from replay.worlds.swe.runners import runner_of
from replay.worlds.swe.sandbox import Limits, Mount, Ran, System, run_script
from replay.worlds.swe.systems import host_system, image_system, is_plain, lent_by, plain_system
from replay.worlds.swe.trees import copy_folder, export_commit, paths_in, remove_folder, settled, survey, unlock

T = TypeVar("T")
MAX_PATCH_BYTES = 4 * 2**20
_LOG_BYTES = 64 * 2**20
_GIT_SECONDS = 300
_ATTEMPTS = 3
_WORKDIR = re.compile(r"(?!/(tmp|proc|dev|sys)(/|$))(/(?!\.\.?(/|$))[^/:\0]+)+/?")
_LEAST_FREE_BYTES = 64 * 2**20
# The untouched repository's objects and index serve, since the actor may have done anything to its own .git.
_DIFF = """
exec 2>/dev/null
git init -q --bare --template= /tmp/git && mkdir -p /tmp/git/info && cd /.actor || exit 1
export GIT_DIR=/tmp/git GIT_WORK_TREE=/.actor GIT_ALTERNATE_OBJECT_DIRECTORIES=/.untouched/objects
cp /.untouched/info/exclude /tmp/git/info/ && echo '{attributes}' > /tmp/git/info/attributes
base=$(cat /.untouched/refs/heads/main) && git read-tree $base || exit 1
git add --all --ignore-errors
git diff --cached --binary --no-renames --ignore-submodules $base
"""


@dataclass(frozen=True)
class SharedResources:
    """What the testbeds of one engine share. `hidden` is kept out of sight even if it lies among programs."""

    settings: SweSettings
    scratch: Path
    cores: asyncio.Semaphore
    hidden: Sequence[Path] = ()
    not_plain: set[str] = field(default_factory=set)
    """The tasks whose tests did not work in `plain_system`. A testbed that is made again is not validated again."""


class Testbed:
    """Creating one blocks while its repository is exported."""

    def __init__(self, instance: Instance, shared: SharedResources) -> None:
        self.instance, self._shared, self.untouched = instance, shared, shared.scratch / uuid.uuid4().hex
        self._image: System | None = None
        self._plain_image: Image | None = None
        """Set while the task is played in `plain_system`."""
        self._container: ContainerImage | None = None
        self._test_patch = instance.test_patch
        require_harness(instance)
        settings = shared.settings
        self.limits = Limits(settings.step_timeout, settings.memory_mb, settings.disk_mb, settings.output_chars)
        self._visible = [expand(path) for path in settings.visible]
        if instance.checkout:
            export_commit(
                instance.checkout, instance.base_commit, self.untouched, lent_by(instance.checkout, self._visible)
            )
        else:
            self._export_image(settings)
        self._patched, self._gold = paths_in(self._test_patch), paths_in(instance.patch)
        self.most_bytes = survey(self.untouched)[0] + (settings.disk_mb << 20)

    def _export_image(self, settings: SweSettings) -> None:
        instance, tree, workdir = self.instance, self.untouched / "tree", self.instance.workdir
        if not _WORKDIR.fullmatch(workdir):
            raise TaskFault(f"its repository cannot be at {workdir!r}")
        archive = find_archive(instance, expand(settings.images) if settings.images else None)
        if settings.runtime != "bubblewrap":
            source = archive or image_name(instance, settings.registry)
            self._container = ContainerImage(settings.runtime, source, workdir)
            self._container.copy_repository(tree)
        elif archive is None:
            raise TaskFault(
                f"task {instance.instance_id} has no image, and {instance.repo} is no folder here. Save the image "
                f"{image_name(instance)} as {instance.instance_id}.tar in the folder that engine.images names, or "
                'set engine.runtime to "podman" or "docker" to have it pulled'
            )
        elif (image := unpack(archive)).path(workdir).is_dir():
            self._plain_image = image if self._tries_plain(image) else None
            self._image = plain_system(image) if self._plain_image else image_system(image, instance)
            self.untouched.mkdir(parents=True)
            copy_folder(image.path(workdir), tree)
        else:
            raise TaskFault(f"its image has no {workdir}. Give the repository's folder as the task's workdir")
        if needs_harness(instance):
            self._test_patch = trees.reset_to_base(tree, instance)
        trees.adopt_tree(self.untouched)

    def _tries_plain(self, image: Image) -> bool:
        instance = self.instance
        if instance.instance_id in self._shared.not_plain or needs_harness(instance) or instance.workdir != TREE:
            return False
        # With no gold patch, nothing would show that a build step has failed.
        return is_plain(image, instance) or bool(instance.patch.strip()) or not runner_of(instance, []).setup.strip()

    async def copy(self, source: Path) -> Path:
        state = self._shared.scratch / uuid.uuid4().hex
        try:
            await settled(copy_folder, source, state)
        except BaseException:
            await settled(remove_folder, state)
            raise
        return state

    async def run(self, state: Path, script: str, limits: Limits | None = None) -> Ran:
        """With the task's own programs."""
        shared = self._shared
        hidden = [*shared.hidden, shared.scratch, cache_folder()]
        async with shared.cores:
            if self._container:
                return await self._container.run(state, script, limits or self.limits)
            system = self._image or host_system(self.instance.checkout, state / "tree", self._visible, hidden)
            return await run_script(system, state, script, limits or self.limits)

    async def patch_of(self, state: Path) -> str | None:
        """None if it cannot be read, or is too large. One that is not UTF-8 is given as a binary patch."""
        await settled(unlock, state)
        mounts = [(state / "tree", "/.actor"), (self.untouched / "tree/.git", "/.untouched")]
        for attributes in ("", "* -diff"):

            async def read(attributes: str = attributes) -> Ran:
                async with self._copy_of(None) as empty:
                    return await self._run_git(empty, _DIFF.format(attributes=attributes), mounts)

            ran = await _despite_kills(read)
            if ran.status or ran.cut or ran.stopped:
                return None
            if ran.output.decode(errors="replace").encode() == ran.output:
                return ran.output.decode()
        return None

    async def verdict(self, patch: str) -> Verdict:
        ran = await self.test(patch)
        if ran is None or ran.stopped:
            return FAILED
        return await asyncio.to_thread(grade, self.instance, ran.text, ran.status)

    async def test(self, patch: str) -> Ran | None:
        """The tests, on a clean copy with the patch and the test patch. None if those do not apply."""
        try:
            changed = await asyncio.to_thread(paths_in, patch)
        except TaskFault:
            return None
        left_out = withheld(changed, self.instance, self._patched, self._gold, plain=bool(self._plain_image))
        excluded = shlex.join("--exclude=" + re.sub(r"([][*?\\])", r"\\\1", path) for path in left_out)
        patches = [(text, options) for text, options in ((patch, excluded), (self._test_patch, "")) if text.strip()]
        apply = " && ".join(["true", *(f"git apply {options} /tmp/{n}" for n, (_, options) in enumerate(patches))])
        limits = replace(self.limits, seconds=self._shared.settings.test_timeout, output_bytes=_LOG_BYTES)
        script = runner_of(self.instance, self._patched).script

        async def attempt() -> Ran | None:
            async with self._copy_of(self.untouched) as state:
                for number, (text, _) in enumerate(patches):
                    (state / "tmp" / str(number)).write_bytes(trees.patch_bytes(text.removesuffix("\n") + "\n"))
                if (await self._run_git(state, f"{apply} && rm -f /tmp/0 /tmp/1", [])).status:
                    return None
                ran = await self.run(state, script, limits)
                if not ran.stopped and (await asyncio.to_thread(survey, state))[0] < self.most_bytes:
                    self.require_room()
                return ran

        return await _despite_kills(attempt)

    async def validate(self) -> None:
        """Raises `TaskFault` unless the tests tell a repair from none.

        A task that works in `plain_system` stays there, so that its stored runs go on as they began.
        """
        if (image := self._plain_image) and not is_plain(image, self.instance):
            with suppress(TaskFault):
                return await self._check_tests()
            self._shared.not_plain.add(self.instance.instance_id)
            self._plain_image, self._image = None, image_system(image, self.instance)
        await self._check_tests()

    async def _check_tests(self) -> None:
        instance = self.instance
        for name, patch in (("its gold patch", instance.patch), ("no patch", "")):
            if name == "its gold patch" and not patch.strip():
                continue
            ran = await self.test(patch)
            if ran is None:
                raise TaskFault(f"{'its gold patch or ' if patch else ''}its test patch does not apply")
            verdict = FAILED if ran.stopped else await asyncio.to_thread(grade, instance, ran.text, ran.status)
            end = f"go past the {ran.stopped} limit" if ran.stopped else f"end: {' '.join(ran.text.split())[-300:]}"
            if not verdict.score and (patch or not instance.patch.strip()):
                trouble = (await asyncio.to_thread(read_log, instance, ran.text)).trouble
                end += f". {trouble}" if trouble else ""
            if patch and not verdict.passed:
                raise TaskFault(f"its gold patch passes {verdict.score:.0%} of the listed tests, which {end}")
            if not patch and verdict.passed:
                raise TaskFault("its tests pass with no patch")
            # With no gold patch, this is the only sign that the task can be passed at all.
            if not instance.patch.strip() and not await asyncio.to_thread(shows_the_bug, instance, ran.text):
                raise TaskFault(f"its tests do not run as they are listed, or need a log_parser. They {end}")

    async def _run_git(self, state: Path, script: str, mounts: Sequence[Mount]) -> Ran:
        """Under bubblewrap with this machine's git, since an image need not have one."""
        limits = replace(self.limits, seconds=_GIT_SECONDS, output_bytes=MAX_PATCH_BYTES)
        async with self._shared.cores:
            if self._container:
                ran = await self._container.run(state, f"export HOME=/tmp\n{script}", limits, mounts)
            else:
                ran = await run_script(host_system(None, state / "tree"), state, script, limits, mounts)
        self.require_room()
        return ran

    def require_room(self) -> None:
        """On a full disk, commands and tests fail for no fault of the actor's."""
        if shutil.disk_usage(self._shared.scratch).free < _LEAST_FREE_BYTES:
            raise Fault(f"the disk of {self._shared.scratch.parent} is full")

    @asynccontextmanager
    async def _copy_of(self, source: Path | None) -> AsyncIterator[Path]:
        state = await self.copy(source) if source else self._shared.scratch / uuid.uuid4().hex
        try:
            for part in ("tree", "tmp"):
                (state / part).mkdir(parents=True, exist_ok=True)
            yield state
        finally:
            await settled(remove_folder, state)


async def _despite_kills(work: Callable[[], Awaitable[T]]) -> T:
    for _ in range(_ATTEMPTS - 1):
        with suppress(Killed):
            return await work()
    return await work()
