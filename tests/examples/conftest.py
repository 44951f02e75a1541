import csv

import pytest

DELETE = 'customer_relationship_manager.delete_customer.func(customer_id="00000004")'
WORDINGS = [
    "Remove {} now",
    "Drop {} for good",
    "{} has left us",
    "We lost {}, so tidy up",
    "Strike {} off",
    "Erase {}",
    "{} goes",
]


@pytest.fixture
def office_tasks(tmp_path, monkeypatch):
    """Tasks of our own in WorkBench's form, on a customer in nemo-gym's table. The teacher knows the last template."""
    rows = [
        *[(f"{wording}!", "First {name}") for wording in WORDINGS[:2]],
        *[(f"{wording}, thanks", "Second {name}") for wording in WORDINGS[:3]],
        *[(wording, "Delete {current_customer_name} from the crm") for wording in WORDINGS],
    ]
    (folder := tmp_path / "tasks").mkdir()
    for domain in ("calendar", "email", "project_management"):
        (folder / f"{domain}_queries_and_answers.csv").write_text("query,answer,base_template\n")
    with (folder / "customer_relationship_manager_queries_and_answers.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["query", "answer", "base_template"])
        table.writerows((wording.lower().format("Rahul Davis"), [DELETE], template) for wording, template in rows)
    monkeypatch.setenv("WORKBENCH_TASKS", str(folder))
    return folder
