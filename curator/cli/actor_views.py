"""An actor's plan and scores, as the terminal shows them."""

from actor_rl.coverage import LARGEST_GROUP
from actor_rl.goal_completion import SCORES
from curator.cli.terminal import figure_columns, new_table, out, say
from curator.evaluation.actors import Figures, percent


def print_plan(plan: Figures) -> None:
    target = f"{plan['coverage']:.0%}"
    sizes = (f"n={n}" for n in plan["psig"])
    table = new_table("tier", *figure_columns("tasks", "pass rate", "never passed", *sizes, f"n for {target}"))
    for name, tier in (*plan["tiers"].items(), ("all", plan)):
        counts = str(tier["tasks"]), f"{tier['pass_rate']:.0%}", str(tier["never_passed"])
        table.add_row(
            name, *counts, *(f"{psig:.0%}" for psig in tier["psig"].values()), str(tier["group_size"] or "none")
        )
    say("Psig, the share of groups of n episodes that would give a gradient:")
    out.print(table)
    say(f"The pilot had {_doubts(plan)}.\n")
    if not plan["cost"]:
        say(f"No group of up to {LARGEST_GROUP} reaches {target}: too many tasks always fail, or always pass.")
    for title, cost in ((f"For {target}", plan["cost"]), ("As configured", plan["configured_cost"])):
        if cost:
            say(
                "{}: groups of {group_size}, {episodes_per_step:,} episodes a step and {episodes:,} in all, with about "
                "{sampled_tokens:,} tokens sampled and {trained_tokens:,} read in training.".format(title, **cost)
            )


def print_scores(figures: Figures) -> None:
    titles = [f"{score}@{figures['k']}" for score in ("TGC mean", "SGC mean", "TGC best", "SGC best")]
    say(f"{figures['actor']} on {figures['split']}, in percent with 95% intervals", "bold")
    for name, own in (("training", figures), ("enlarged", figures["enlarged"])):
        if own is None:
            continue
        say("\nAt the {} budget of {max_turns} turns and {max_tokens:,} tokens".format(name, **own["budget"]))
        table = new_table("difficulty", *figure_columns("tasks", *titles))
        for tier, scores in (*own["by_difficulty"].items(), ("all", own)):
            cells = (percent(scores[key], scores["intervals"].get(key)) for key in SCORES)
            table.add_row(tier, str(scores["tasks"]), *cells)
        out.print(table)
        say(f"There were {_doubts(own)}.")
        say(f"{own['out_of_budget']} episode(s) used up the budget. Read them with: curator show {own['run']}")
        if gain := own.get("gain"):
            say(f"The larger budget changes TGC by {percent(gain['tgc'], gain['interval'])} points.")
        for command in own.get("export", ()):
            say(command)
    if seen := figures["trained_on"]:
        say(f"It was trained on {len(seen)} of these scenarios, so its score says nothing of new tasks.", "yellow")
    if figures["note"]:
        say(f"\n{figures['note']}", "dim")


def _doubts(figures: Figures) -> str:
    repeats = f", and {figures['repeats']} that repeat another" if figures["repeats"] else ""
    return f"{figures['quarantined']} quarantined episode(s){repeats}"
