"""AppWorld's frozen clock."""

from datetime import datetime

from .layout import local_apps


def freeze_clock() -> None:
    """The first freeze searches every module for clocks; those nested in it cost nothing."""
    local_apps.set_local_date_and_time(datetime(2000, 1, 1))
