"""How long work reports its progress, without knowing where it is shown."""

from collections import Counter
from collections.abc import Callable
from functools import cached_property


class Progress:
    """Shows nothing. The CLI has a subclass that draws bars."""

    @cached_property
    def reused(self) -> Counter[str]:
        """By kind, the work that was found done, such as the "steps" of a training."""
        return Counter()

    def stage(self, name: str, total: int) -> Callable[[int], None]:
        """Start a stage. Call the result with the number of units that were just finished."""
        return lambda units: None

    def branch_played(self) -> None:
        """A unit, such as a repair, takes many branches. With a slow model, they are the only sign of life."""
