"""What a task asks, for people to read."""

from typing import Protocol, runtime_checkable

from evalplane.domain.trials import Task


@runtime_checkable
class HasStatements(Protocol):
    """An optional protocol for tasksets. With it, the web view shows the prompt even for a trial that called no
    model."""

    def statement(self, task: Task) -> str: ...
