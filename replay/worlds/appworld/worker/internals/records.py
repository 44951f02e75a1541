"""The plainest reads of records, as SQL. For each, AppWorld opens an ORM session, and a fork compiles the query anew.

No model has a relationship or a load event, so a record is its row's values and no more.
"""

import importlib
from collections.abc import Callable, Iterator, Mapping
from functools import cache, lru_cache
from typing import Any

from appworld.common import datetime

from .layout import databases

_orm: Any = importlib.import_module("sqlalchemy.orm")
_PLAIN = {"Integer": int, "AutoString": str, "Boolean": bool}
"""By SQLAlchemy's type of a column, the values that it passes to SQLite as they are."""
_TIMES = 1024

_Equal = Mapping[str, Any]


class _NotPlain(Exception):
    """The read is left to AppWorld."""


def read_directly() -> None:
    _replace("by_id", lambda model, id: next(_records(model, {"id": id}), None))
    _replace("find_one", lambda model, /, **equal: next(_records(model, equal), None) if equal else model.first())
    _replace("find_all", lambda model, /, **equal: list(_records(model, equal)))
    _replace("count", lambda model, /, **equal: next(_rows(model, "count(id)", equal))[0])
    _replace("size", lambda model: next(_rows(model, "count(*)", {}))[0])
    # It writes each time out and parses it again. The result is immutable.
    times = datetime.SqlalchemyDateTimeProcessor
    times.process_result_value = lru_cache(_TIMES)(times.process_result_value)


def _replace(name: str, directly: Callable[..., Any]) -> None:
    by_session = getattr(databases.SQLModel, name).__func__

    def read(model: Any, /, *arguments: Any, **equal: Any) -> Any:
        if hasattr(model, "__table__") and (name == "by_id" or not arguments):
            try:
                return directly(model, *arguments, **equal)
            except (_NotPlain, OverflowError, UnicodeError):
                pass
        return by_session(model, *arguments, **equal)

    setattr(databases.SQLModel, name, classmethod(read))


def _records(model: Any, equal: _Equal) -> Iterator[Any]:
    columns, readers = _reading(model, model.db.engine.dialect)
    for row in _rows(model, columns, equal):
        record = model.__mapper__.class_manager.new_instance()
        values = zip(readers.items(), row, strict=True)
        vars(record).update({name: read(value) if read else value for (name, read), value in values})
        _orm.make_transient_to_detached(record)
        record.set_db_home_path()
        yield record


def _rows(model: Any, columns: str, equal: _Equal) -> Iterator[Any]:
    kinds, database = _kinds(model), model.db
    if any(type(value) is not kinds.get(name) for name, value in equal.items()):
        raise _NotPlain
    where = " AND ".join(f'"{name}" = ?' for name in equal)
    query = f'SELECT {columns} FROM "{model.__table__.name}"' + (f" WHERE {where}" if where else "")
    rows: list[Any] = database.connection.execute(query, tuple(equal.values())).fetchall()
    database.engine.dialect.do_rollback(database.connection)  # As a session does when it closes.
    return iter(rows)


@cache
def _kinds(model: Any) -> dict[str, type | None]:
    stored = {"id", *model.field_names()}
    return {own.name: _PLAIN.get(type(own.type).__name__) for own in model.__table__.columns if own.name in stored}


@cache
def _reading(model: Any, dialect: Any) -> tuple[str, dict[str, Callable[[Any], Any] | None]]:
    """The columns, and what turns each one's stored value into the attribute's."""
    columns = model.__mapper__.columns
    readers = {key: own.type.dialect_impl(dialect).result_processor(dialect, None) for key, own in columns.items()}
    return ", ".join(f'"{own.name}"' for own in columns), readers
