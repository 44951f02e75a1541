import subprocess
import sys

from replay.worlds.appworld.worker import immortal

PROGRAM = """
import gc, runpy, sys
def function(): return "a constant of its own"
table = {"key " + str(1): [float(len(sys.argv))]}
old = [function, function.__code__, function(), *table, table["key 1"][0]]
runpy.run_path(sys.argv[1])["make_immortal"]()
table["new"] = [table]
gc.collect()
print([sys.getrefcount(thing) > 2**30 for thing in (*old, table["new"])])
"""


def test_what_exists_becomes_immortal_where_python_can_and_what_comes_later_does_not():
    """`make test-newest` runs this on a Python that can."""
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, immortal.__file__], capture_output=True, text=True, check=True
    )
    assert done.stdout.strip() == str([sys.version_info[:2] in ((3, 12), (3, 13))] * 5 + [False])
