"""Runs mini-swe-agent's own command on a copy of a planted task, and then the task's tests."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

task, scratch = json.load(sys.stdin), Path(os.environ["CURATOR_SCRATCH"])
tree = shutil.copytree(task["tree"], scratch / "tree")
settings = {"MSWEA_CONFIGURED": "1", "MSWEA_COST_TRACKING": "ignore_errors", "MSWEA_GLOBAL_CONFIG_DIR": str(scratch)}
mini = [Path(sys.executable).with_name("mini"), "--model", "openai/small", "--task", task["instruction"]]
mini += ["--yolo", "--exit-immediately", "--output", scratch / "log.json"]
subprocess.run(mini, cwd=tree, env=os.environ | settings, check=True)
subprocess.run(["git", "apply"], cwd=tree, input=task["test_patch"], text=True, check=True)
print(json.dumps({"passed": subprocess.run(task["test"], cwd=tree, env={"PYTHONPATH": "src"}).returncode == 0}))
