"""One small bug, stated as each data set states its tasks, in an image that is laid out as that data set's are."""

import csv
import json
import os
import shutil
import signal
import subprocess
from dataclasses import replace
from tempfile import TemporaryDirectory

import pytest

from replay.errors import BadInput, Fatal, TaskFault
from replay.progress import Progress
from replay.protocols import Action
from replay.records import Trajectory
from replay.worlds.swe import systems
from replay.worlds.swe.trees import git
from tests.replay.worlds.swe.archives import archive_of, commit, diff, layer_of, programs

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("own_cache")]

FIX = "echo hello > word"
FILES = {"word": "helo\n", "built": "helo\n", "tests/t.py": "old\n", ".gitignore": "built\n"}
# As a real toolchain does, it reads a download in the home folder and writes there. The tests see only what it built.
BUILD = b'#!/bin/bash\n[ -f ~/.m2/download ] && : > ~/.m2/lock && echo "$(< word)" > built\n'
CHECK = b'#!/bin/bash\n[ $1 = old ] || [ "$(< built) $(< tests/t.py)" = "hello new" ]\n'
MAVEN = b'#!/bin/bash\nif check ${2#-Dtest=}; then echo "[INFO] BUILD SUCCESS"; else echo "[INFO] BUILD FAILURE"; fi\n'
EACH = 'for t in old new; do check $t && s=PASSED || s=FAILED; echo "{}"; done'
EVAL_SCRIPT = """#!/bin/bash
set -uxo pipefail
cd /testbed
git checkout 0a1b tests/t.py
git apply --verbose --reject - <<'EOF_1'
exit 1
EOF_1
build && mvn test -Dtest=warm-up
: '>>>>> Start Test Output'
mvn test -Dtest=old
mvn test -Dtest=new
: '>>>>> End Test Output'
git checkout 0a1b tests/t.py
"""
PRO_SCRIPT = f"""#!/bin/bash
[ "$PWD $1" = "/app tests/t.py,it's.py" ] && build || exit 2
echo 'FAILED old'
{EACH.format("$s $t")} >&2
exit 1
"""
PRO_PARSER = """
import json, sys
lines = (line.split() for line in open(sys.argv[2]))
json.dump({"tests": [{"name": name, "status": status} for status, name in lines]}, open(sys.argv[3], "w"))
"""
V2_PARSERS = """
from lib.agent.outcomes import SEPARATOR
NAME_TO_PARSER = {}
def parse_log_own(log):
    return dict(line.split(SEPARATOR) for line in log.splitlines() if SEPARATOR in line)
"""


@pytest.fixture
def state_task(needs, swe_tasks, tmp_path):
    """From a data set's name, its one task. The image is `bug.tar` in `tmp_path`."""
    needs("bwrap")
    repository, harness = tmp_path / "repository", tmp_path / "harness"
    base, later = commit(repository, FILES), commit(repository, {"tests/t.py": "new\n"})
    git(repository, "checkout", "--quiet", base)
    scripts = {"run_scripts/bug/run_script.sh": PRO_SCRIPT, "run_scripts/bug/parser.py": PRO_PARSER}
    commit(harness, scripts | {"lib/agent/log_parsers.py": V2_PARSERS, "lib/agent/outcomes.py": "SEPARATOR = ': '"})

    common = {"instance_id": "bug", "repo": "o/greeter", "base_commit": base, "problem_statement": "It misspells."}
    common |= {"patch": diff("word", "helo", ["hello"]), "test_patch": diff("tests/t.py", "old", ["new"])}
    lists = {"FAIL_TO_PASS": ["new"], "PASS_TO_PASS": ["old"]}
    pro = {"fail_to_pass": "['new']", "pass_to_pass": '["old"]', "requirements": "Say hello.", "dockerhub_tag": "v1"}
    pro |= {"selected_test_files_to_run": repr(["tests/t.py", "it's.py"]), "test_patch": ""}
    pro |= {"before_repo_set_cmd": f"git reset --hard {base}\ngit checkout {later} -- tests/t.py \n"}
    v1 = {"python": "3.9", "install": "build", "test_cmd": "run-tests", "log_parser": "parse_log_pytest", "x": None}
    v2 = {"install": ["make"], "test_cmd": ["build", EACH.format("$t (3ms): $s"), "false"]}
    v2 |= {"base_image_name": "c", "log_parser": "parse_log_own"}
    rows = {
        "multilingual": ("testbed", lists | {"eval_script": EVAL_SCRIPT, "log_parser": "parse_log_maven"}),
        "own": ("testbed", lists | {"test_cmd": f"cat word *.xml > built; {EACH.format('$s $t')}"}),
        "pro": ("app", pro),
        "rebench": ("testbed", lists | {"install_config": v1, "docker_image": "o/bug", "requirements": "six==1"}),
        "rebench v2": (
            "greeter",
            lists | {"install_config": v2, "image_name": "o/bug", "PASS_TO_PASS": ["old (12ms)"]},
        ),
    }
    tools = {"usr/bin/build": BUILD, "usr/bin/check": CHECK, "usr/bin/mvn": MAVEN, "root/.m2/download": b""}
    tools |= {"usr/bin/run-tests": f'#!/bin/bash\n[ "$* $CONDA" = "tests/t.py on" ] && {EACH.format("$s $t")}'.encode()}
    tools |= {"opt/conda/envs/testbed": None, "opt/conda/bin/activate": b"export CONDA=on"}

    def make(data_set, *more_programs, **settings):
        place, own = rows[data_set]
        layers = [programs("bash", "cat", "ln", *more_programs), tools, layer_of(repository, place)]
        (tmp_path / "bug.tar").write_bytes(archive_of(layers, "docker"))
        path = tmp_path / ("tasks.csv" if data_set == "pro" else "tasks.jsonl")
        with path.open("w", newline="") as file:
            if data_set == "pro":
                csv.writer(file).writerows(zip(*(common | own).items(), strict=True))
            else:
                json.dump(common | own, file)
        return swe_tasks(path, **{"images": str(tmp_path), "harness": str(harness)} | settings)

    return make


@pytest.fixture
def overlays(needs):
    needs("bwrap")
    if not systems._has_overlays():
        pytest.skip("this bubblewrap has no overlays")


@pytest.mark.parametrize(
    ("data_set", "workdir"),
    [("multilingual", "/testbed"), ("pro", "/app"), ("rebench", "/testbed"), ("rebench v2", "/greeter")],
)
async def test_a_task_is_built_and_tested_as_its_data_set_says(data_set, workdir, state_task, play, overlays):
    async with state_task(data_set).open() as engine:
        steps = ["pwd; : > /usr/mine", "echo /usr/m* $(< tests/t.py)", f"cd /testbed && {FIX}"]
        (first, second, _), fixed = await play(engine, "bug", *steps)
        _, only_built = await play(engine, "bug", "echo hello > built")
        instruction = engine.task("bug").instruction
    assert (first.output, second.output) == (f"{workdir}\n", "/usr/m* old\n")
    assert fixed.verdict.passed and only_built.verdict.score == 0.5
    assert instruction == "It misspells." + ("\n\nRequirements:\nSay hello." if data_set == "pro" else "")


async def test_a_task_that_works_in_a_read_only_image_goes_on_as_its_stored_runs_began(state_task, play):
    async with state_task("own").open() as engine:
        look = "echo $HOME $USER $CONDA; : > /usr/mine"
        (seen, _), fixed = await play(engine, "bug", look, ": > word; echo hello > pom.xml")
    assert "\n/tmp testbed\n" in seen.output and "Read-only" in seen.output
    assert fixed.verdict.passed


async def test_a_task_that_needs_the_images_home_keeps_it_when_its_testbed_is_made_again(state_task, play, overlays):
    async with state_task("multilingual").open() as engine:
        await (await engine.open("bug")).close()
        engine._testbeds.clear()
        (seen,), _ = await play(engine, "bug", "echo $HOME $USER")
    assert seen.output == "/root root\n"


async def test_what_is_written_over_an_image_counts_as_memory(state_task, play, overlays):
    async with state_task("multilingual", "head", "sleep", memory_mb=64).open() as engine:
        (outcome,), _ = await play(engine, "bug", "head -c 80M /dev/zero > /usr/big; sleep 30")
    assert outcome.ending == "memory"


async def test_without_overlays_an_image_is_read_only(state_task, play, monkeypatch, tmp_path):
    monkeypatch.setattr(systems, "_has_overlays", lambda: False)
    with pytest.raises(TaskFault, match="its gold patch passes 50%"):
        async with state_task("multilingual").open() as engine:
            await engine.open("bug")
    (tmp_path / "harness/run_scripts/bug/run_script.sh").write_text(PRO_SCRIPT.replace("build", "cat word > built"))
    async with state_task("pro").open() as engine:
        assert (await play(engine, "bug", f"cd /testbed && {FIX}"))[1].verdict.passed


@pytest.mark.parametrize(
    ("data_set", "file"), [("pro", "run_scripts/bug/parser.py"), ("rebench v2", "lib/agent/log_parsers.py")]
)
async def test_a_harness_is_required_and_counts_in_the_identity(data_set, file, state_task, tmp_path):
    with pytest.raises(BadInput, match=r"Clone that repository, and give --set engine\.harness"):
        state_task(data_set, harness="").select("all")
    before = state_task(data_set).facts()
    (tmp_path / "harness" / file).write_text("import a_missing_package")
    tasks = state_task(data_set)
    assert tasks.facts() != before
    with pytest.raises(TaskFault, match=r"cannot read its log: .*a_missing_package"):
        async with tasks.open() as engine:
            await engine.open("bug")

    played = Trajectory(
        id="t",
        task_id="bug",
        actor="a",
        messages=[{"role": "user", "content": ""}],
        steps=[],
        verdict=None,
        patch="a patch",
    )
    (command,) = await tasks.export([[played]], tmp_path / "out", "mine", Progress())
    assert str(path := tmp_path / "out/mine-1.json") in command
    assert json.loads(path.read_text()) == [{"instance_id": "bug", "patch": "a patch", "prefix": "mine-1"}]


@pytest.fixture
def short_folder():
    """Podman's clean-up refuses a `runroot` of over 50 characters, and `podman run` then waits 20 seconds for it."""
    with TemporaryDirectory(dir="/tmp") as folder:
        yield folder


@pytest.fixture
def podman(needs, tmp_path_factory, short_folder, monkeypatch):
    """With a store of its own, and within this machine's limits on files and processes."""
    program, folder = needs("podman"), tmp_path_factory.mktemp("podman")
    engine = f'[engine]\ntmp_dir = "{folder}/tmp"\n' + 'runtime = "runc"\n' * bool(shutil.which("runc"))
    (folder / "own.conf").write_text(
        f'[containers]\ndefault_ulimits = ["nofile=1024:1024", "nproc=4096:4096"]\n{engine}'
    )
    (folder / "storage.conf").write_text(
        f'[storage]\ndriver = "vfs"\ngraphroot = "{folder}/store"\nrunroot = "{short_folder}"\n'
    )
    monkeypatch.setenv("CONTAINERS_CONF", str(folder / "own.conf"))
    monkeypatch.setenv("CONTAINERS_STORAGE_CONF", str(folder / "storage.conf"))

    def ask(*arguments):
        return subprocess.run([program, *arguments], capture_output=True, text=True, check=True).stdout.split()

    yield ask
    left = ask("ps", "--all", "--quiet")
    for file in folder.glob("tmp/pause.pid"):  # Without root, Podman leaves a process that holds its namespace.
        os.kill(int(file.read_text()), signal.SIGTERM)
    assert left == []


GIT = ("git", "mkdir", "cp", "rm")


async def test_podman_plays_and_judges_a_task(state_task, play, podman, monkeypatch):
    monkeypatch.setenv("https_proxy", "secret")
    tasks = state_task("pro", *GIT, runtime="podman")
    assert tasks.facts()["engine.runtime"] == "podman"
    async with tasks.open() as engine:
        look = "echo $PWD $https_proxy $FROM_IMAGE /sys/class/net/*; : > /usr/mine; : > /tmp/kept; exit 125"
        (seen, later), fixed = await play(engine, "bug", look, f"echo /usr/m* /tmp/k*; cd /testbed; {FIX}; kill -INT 0")
        assert seen.output.endswith("Exit status 125.\n/app 1 /sys/class/net/lo\n") and fixed.verdict.passed
        assert "/usr/m* /tmp/kept" in later.output

        world = await engine.open("bug")
        world._testbed.limits = replace(world._testbed.limits, seconds=2)
        assert "stopped after 2 seconds" in (await world.execute(Action("while :; do :; done"))).output
        await world.close()


async def test_docker_pulls_an_image_and_hands_files_back(state_task, podman, tmp_path, monkeypatch):
    """Docker's place is taken by a script that pulls from a file, and leaves all else to Podman."""
    (docker := tmp_path / "bin/docker").parent.mkdir()
    pull = f'podman tag $(podman load -q -i {tmp_path}/bug.tar | sed "s/.* //") "$4"'
    docker.write_text(f'#!/bin/sh\nif [ $1 = pull ]; then {pull}; else exec podman "$@"; fi\n')
    docker.chmod(0o755)
    monkeypatch.setenv("PATH", f"{docker.parent}{os.pathsep}{os.environ['PATH']}")
    owner = os.getuid() or 4321
    monkeypatch.setattr(os, "getuid", lambda: owner)  # Under root, this makes the container's files another user's.
    tasks = state_task("rebench v2", *GIT, "chown", runtime="docker", registry="localhost", images="")
    async with tasks.open() as engine:
        world = await engine.open("bug")
        assert (await world.execute(Action(": > made; git status --short"))).output == "?? made\n"
        assert (world._state / "tree/made").stat().st_uid == owner
        await world.close()
    assert podman("images", "--format", "{{.Repository}}") == ["localhost/o/bug"]


def test_a_runtime_that_does_not_work_is_refused(state_task, tmp_path, monkeypatch):
    (docker := tmp_path / "docker").write_text("#!/bin/sh\necho The daemon is not running. >&2; exit 1\n")
    docker.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    with pytest.raises(Fatal, match=r"docker cannot run here: .*The daemon is not running"):
        state_task("pro", runtime="docker")
