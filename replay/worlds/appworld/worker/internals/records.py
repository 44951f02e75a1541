"""Reading a record by its id, and counting records, without the ORM session that AppWorld opens each time."""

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
        query, readers = _reading(model, model.db.engine.dialect)
        if (row := _row(model, query, id)) is None:
            return None
        record = model.__mapper__.class_manager.new_instance()
        values = zip(readers.items(), row, strict=True)
        vars(record).update({name: read(value) if read else value for (name, read), value in values})
        _orm.make_transient_to_detached(record)
        record.set_db_home_path()
        return record

    def size(model: Any) -> Any:
        return _row(model, f'SELECT count(*) FROM "{model.__table__.name}"')[0]

    databases.SQLModel.by_id, databases.SQLModel.size = classmethod(by_id), classmethod(size)
    # It writes each time out and parses it again. The result is immutable.
    kind = datetime.SqlalchemyDateTimeProcessor
    kind.process_result_value = lru_cache(_TIMES)(kind.process_result_value)


def _row(model: Any, query: str, *parameters: int) -> Any:
    row = model.db.connection.execute(query, parameters).fetchone()
    model.db.engine.dialect.do_rollback(model.db.connection)  # As a session does when it closes.
    return row


@cache
def _reading(model: Any, dialect: Any) -> tuple[str, dict[str, Callable[[Any], Any] | None]]:
    """The query, and what turns each column's stored value into the attribute's."""
    columns = model.__mapper__.columns
    names = ", ".join(f'"{column.name}"' for column in columns)
    readers = {
        key: column.type.dialect_impl(dialect).result_processor(dialect, None) for key, column in columns.items()
    }
    return f'SELECT {names} FROM "{model.__table__.name}" WHERE id = ?', readers
