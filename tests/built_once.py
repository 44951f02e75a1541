"""The tests run over a thousand commands in one process. What each would build alike is built once."""

from functools import cache

import httpcore2
import typer.main
import typer.testing

from curator.starter import teacher


def build_once(patch):
    """Typer's tree of commands, the certificates that each client of a server loads, and the teacher's tasks."""
    commands = cache(typer.main.get_command)
    patch.setattr(typer.main, "get_command", commands)
    patch.setattr(typer.testing, "_get_command", commands)
    patch.setattr(httpcore2, "default_ssl_context", cache(httpcore2.default_ssl_context))
    patch.setattr(teacher, "starter_tasks", cache(teacher.starter_tasks))
