"""Reading a record by its id. An API does that for each record that it shows, and opens an ORM session each time."""

import importlib
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

from appworld.common import datetime

from .layout import databases

_orm: Any = importlib.import_module("sqlalchemy.orm")
_LARGEST_ID = 2**63
_TIMES = 1024


def read_directly() -> None:
    """No model has a relationship or a load event, so a record is its row's values and no more."""
    by_session = databases.SQLModel.by_id.__func__

    def by_id(model: Any, id: Any) -> Any:
        if type(id) is not int or abs(id) >= _LARGEST_ID or not hasattr(model, "__table__"):
            return by_session(model, id)
        dialect, connection = model.db.engine.dialect, model.db.connection
        query, readers = _reading(model, dialect)
        row = connection.execute(query, (id,)).fetchone()
        dialect.do_rollback(connection)  # As a session does when it closes.
        if row is None:
            return None
        record = model.__mapper__.class_manager.new_instance()
        values = zip(readers.items(), row, strict=True)
        vars(record).update({name: read(value) if read else value for (name, read), value in values})
        _orm.make_transient_to_detached(record)
        record.set_db_home_path()
        return record

    databases.SQLModel.by_id = classmethod(by_id)
    # It writes each time out and parses it again. The result is immutable.
    kind = datetime.SqlalchemyDateTimeProcessor
    kind.process_result_value = lru_cache(_TIMES)(kind.process_result_value)


@cache
def _reading(model: Any, dialect: Any) -> tuple[str, dict[str, Callable[[Any], Any] | None]]:
    """The query, and what turns each column's stored value into the attribute's."""
    columns = model.__mapper__.columns
    names = ", ".join(f'"{column.name}"' for column in columns)
    readers = {
        key: column.type.dialect_impl(dialect).result_processor(dialect, None) for key, column in columns.items()
    }
    return f'SELECT {names} FROM "{model.__table__.name}" WHERE id = ?', readers
