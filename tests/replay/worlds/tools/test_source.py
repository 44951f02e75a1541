import sys
from dataclasses import dataclass

import pytest

from replay.worlds.tools.source import source_hash
from replay.worlds.tools.world_class import load_class


@pytest.mark.parametrize(
    ("imports", "edited"),
    [
        ("try:\n    from . import rules\nexcept ImportError:\n    import rules", "rules.py"),
        ("import store.rules", "store/__init__.py"),
    ],
)
def test_an_imported_file_is_part_of_the_source(tmp_path, monkeypatch, imports, edited):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "store").mkdir()
    for file in ("rules.py", "store/__init__.py", "store/rules.py"):
        (tmp_path / file).write_text(f"# {file}")
    (tmp_path / "mine.py").write_text(
        f"def load():\n    {imports.replace(chr(10), chr(10) + '    ')}\nclass World: ..."
    )
    world = load_class(name := f"{tmp_path}/mine.py:World", "")
    before = source_hash(name, world)
    (tmp_path / edited).write_text("LIMIT = 3")
    assert source_hash(name, world) != before


@dataclass
class Order:
    number: int


@pytest.mark.parametrize(
    "member",
    [lambda n: property(lambda self: n), lambda n: {n}, lambda n: [Order(n)], lambda n: lambda self, *, limit=n: limit],
    ids=["property", "set", "dataclass", "keyword"],
)
def test_each_member_of_a_class_in_a_script_is_part_of_its_source(member):
    one, same, other = (source_hash("python:World", type("World", (), {"own": member(n)})) for n in (1, 1, 2))
    assert one == same != other


def test_each_of_two_worlds_imports_the_module_that_is_beside_it(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    for name in ("old", "new"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "shop_prices.py").write_text(f"OF = {name!r}")
        (tmp_path / name / "shop.py").write_text("from shop_prices import OF\nclass Shop:\n    prices = OF")
    order = ["old", "new", "old"]
    assert [load_class(f"{tmp_path}/{name}/shop.py:Shop", "").prices for name in order] == order
