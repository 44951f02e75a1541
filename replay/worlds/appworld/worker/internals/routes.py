"""The apps' routes. Building all of them, and their docs, is half of a start-up, and an episode calls a few."""

import importlib
from collections.abc import Callable
from functools import cache
from typing import Any, Literal

from appworld import requester

from .deferring import deferred
from .layout import imports

_routing: Any = importlib.import_module("fastapi.routing")
"""AppWorld's FastAPI, which a type checker in the driver's environment does not see."""


def defer_routes() -> None:
    """From now on a new route has only what it takes to match a request, until more is asked of it."""
    build_route = _routing.APIRoute.__init__

    def begin(route: Any, path: str, endpoint: Callable[..., Any], **options: Any) -> None:
        route.path, route.endpoint, route.methods = path, endpoint, {method.upper() for method in options["methods"]}
        route.path_regex, route.path_format, route.param_convertors = _routing.compile_path(path)
        route.build = cache(lambda: build_route(route, path, endpoint, **options))
        route.mark = deferred.add(route.build)

    def finish(route: Any, attribute: str) -> Any:
        route.mark()
        route.build()
        return object.__getattribute__(route, attribute)

    _routing.APIRoute.__init__, _routing.APIRoute.__getattr__ = begin, finish


def skip_docs() -> None:
    """The requester generates an app's whole OpenAPI document in order to look up a path and a method."""
    requester._get_api_name_to_doc = _addresses


@cache
def _addresses(app: str, include_private_apis: Literal[True]) -> dict[str, dict[str, str]]:
    return {
        route.endpoint.__name__: {"path": f"/{app}{route.path_format}", "method": method}
        for route in imports.import_apis_module(app).app.routes
        if isinstance(route, _routing.APIRoute) and "No-API-Docs" not in (route.endpoint.__doc__ or "")
        for method in route.methods
    }
