import pytest

from replay.errors import BadInput
from replay.programs.task_file import read_tasks

TASKS = [
    {"id": "1", "instruction": "Go, now; né.", "split": "dev", "Order": "007"},
    {"id": "2", "instruction": "a\nb", "Order": ""},
]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'id,instruction,split,Order\n1,"Go, now; né.",dev,007\n2,"a\nb",,\n'),
        ("a.CSV", '\ufeffsep=;\r\nID; Instruction ;Split;Order;\r\n\r\n1;"Go, now; né."; dev ;007;\r\n;;;\r\n2;"a\nb"'),
        ("a.tsv", 'My tasks\n\nid\tinstruction\tsplit\tOrder\n1\tGo, now; né.\tdev\t007\n2\t"a\nb"\t\t\n'),
        ("a.jsonl", '{"id": "1", "Instruction": "Go, now; né.", "SPLIT": "dev", "Order": "007"}\n\n'
                    '{"id": "2", "instruction": "a\\nb", "Order": ""}'),
    ],
)  # fmt: skip
def test_tasks_are_read_as_people_save_them(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert list(read_tasks(tmp_path / name)[0].values()) == TASKS


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "id,question\n1,Go.", "no header with the columns id and instruction"),
        ("a.csv", "id,instruction\n1,Go, now.", "line 2 has more cells"),
        ("a.csv", 'id,instruction\n1,"Go.\n2,Stop.', "cannot be read as CSV"),
        ("a.csv", "id,instruction\n1,Go.\n1,Stop.", "line 3 has the id '1'"),
        ("a.jsonl", '{"id": "1"}', "line 1: `instruction`"),
        ("a.jsonl", "\n", "holds no task"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(BadInput, match=message):
        read_tasks(tmp_path / name)
