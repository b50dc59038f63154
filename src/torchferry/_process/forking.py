"""What a forked child must make its own of all that it inherits."""

from typing import Any

from torchferry._transfer import classes


class Inheritance:
    """Made in the parent just before the fork. `content` is what the child is started for."""

    def __init__(self, content: Any) -> None:
        self._content = content

    def adopt(self) -> None:
        """In the child, before any user code."""
        classes.freeze_inheritance()

    def finish(self) -> None:
        """In the child, just before it exits."""
