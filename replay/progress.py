"""How long work reports its progress, without knowing where it is shown."""

from collections.abc import Callable


class Progress:
    """Shows nothing. The CLI has a subclass that draws bars."""

    def stage(self, name: str, total: int) -> Callable[[int], None]:
        """Start a stage. Call the result with the number of units that were just finished."""
        return lambda units: None
