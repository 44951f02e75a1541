"""AppWorld's check of a step's syntax parses it twice with libcst, which takes as long as an API call."""

import ast
import re
from functools import cache

from appworld.common import safety_guard

_WORD = re.compile(r"\w+")


class QuickGuard(safety_guard.SafetyGuard):  # type: ignore[misc]
    """Passes code in which the check could find nothing, and leaves all other code to it."""

    # It looks each module up again for each of its functions, after every step.
    module_by_path = staticmethod(cache(safety_guard.SafetyGuard.module_by_path))

    def __init__(self) -> None:
        super().__init__()
        paths = safety_guard.DISALLOWED_FUNCTION_PATHS
        self._forbidden = {frozenset(path.removeprefix("builtins.").split(".")) for path in paths}

    def is_syntax_safe(self, code: str) -> tuple[bool, str]:
        verdict: tuple[bool, str] = (True, "") if self.is_plain(code) else super().is_syntax_safe(code)
        return verdict

    def is_plain(self, code: str) -> bool:
        """However it is aliased, a forbidden function is found only if each part of its path is in the code."""
        words = set(_WORD.findall(code))
        if any(parts <= words for parts in self._forbidden):
            return False
        try:
            # Python reads a full-width name as the plain one, and the check does not.
            return "import" not in words or (code.isascii() and all(map(_allowed, ast.walk(ast.parse(code)))))
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return False


def _allowed(node: ast.AST) -> bool:
    if isinstance(node, ast.Import):
        return all(alias.name in safety_guard.ALLOWED_MODULE_NAMES and "." not in alias.name for alias in node.names)
    if isinstance(node, ast.ImportFrom):
        return node.module in safety_guard.ALLOWED_MODULE_NAMES and node.names[0].name != "*"
    return True
