"""What `--help` adds to the commands: their groups, and an example of each. A new command needs a line in both."""

from typing import Any

GROUPS = {
    "Start here": ("demo", "init", "doctor"),
    "Get failures": ("collect", "import", "check"),
    "Repair them": ("repair", "replay", "sweep"),
    "Read the results": ("report", "show", "export"),
    "Make the agent better": ("dataset", "lessons", "compare", "actor"),
    "Compare curators": ("pool", "eval"),
    "Train a curator": ("label", "train", "campaign"),
    "Tasks, models and settings": ("world", "swe", "download", "adapters", "starter", "config", "gpu"),
}
EXAMPLES = {
    "demo": "--out runs/demo",
    "init": "--actor Qwen/Qwen3-8B --actor-url http://localhost:8000/v1",
    "doctor": "--config curator.toml",
    "collect": "--tasks dev --episodes 2 --out runs/dev",
    "import": "logs/my-agent --out runs/mine",
    "check": "runs/mine",
    "repair": "runs/dev --candidates 4 --limit 10",
    "replay": 'runs/demo --id requests-03_2 --step 4 --hint "Add no words."',
    "sweep": "runs/demo --id requests-03_2",
    "report": "runs/demo",
    "show": "runs/demo --id requests-03_2",
    "export": "runs/dev --out outputs",
    "dataset": "runs/fit --as sft --out repairs.jsonl",
    "lessons": "runs/fit --out lessons.json",
    "compare": "runs/old runs/new --fail-if-worse",
    "actor distil": "runs/fit --out runs/distilled",
    "actor compare": "adapters/actor runs/distilled",
    "pool": "runs/dev --out runs/pool",
    "eval": "configs/starter/eval.toml",
    "label": "configs/starter/label.toml",
    "train sft": "configs/starter/sft.toml",
    "train dpo": "configs/starter/dpo.toml",
    "train grpo": "configs/starter/grpo-r6-sft.toml",
    "actor plan": "configs/starter/actor.toml",
    "actor train": "configs/starter/actor.toml --out runs/actor",
    "actor eval": "configs/starter/actor.toml --out runs/actor",
    "campaign": "configs/starter/campaign.toml",
    "world check": "world.py:Lights",
    "swe plant": "inflection==0.5.1 --count 10 --out runs/planted",
    "download": "~/appworld",
    "adapters list": "--json",
    "adapters verify": "",
    "adapters record": '--origin "Trained again on new labels"',
    "starter build": "configs/starter/build.toml",
    "config show": "curator.toml --changed",
    "gpu": "--tokens 4096",
}
"""By command, what follows its name."""


def add_guide(root: Any) -> None:
    """Put the top commands in the order and the panels of `GROUPS`, and each example under its command's help."""
    panels = {name: title for title, names in GROUPS.items() for name in names}
    root.commands = {name: root.commands[name] for name in (*panels, *root.commands) if name in root.commands}
    for name, command in root.commands.items():
        command.rich_help_panel = panels.get(name)
    for name, command in leaves(root).items():
        if name in EXAMPLES:
            command.epilog = f"Example: curator {name} {EXAMPLES[name]}".strip()


def leaves(group: Any) -> dict[str, Any]:
    """The commands that do something, by their full names, such as "train sft"."""
    found: dict[str, Any] = {}
    for name, command in group.commands.items():
        inner = leaves(command) if hasattr(command, "commands") else {"": command}
        found |= {f"{name} {rest}".strip(): leaf for rest, leaf in inner.items()}
    return found
