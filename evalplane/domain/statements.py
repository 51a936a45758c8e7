"""What a task asks, for people to read."""

from typing import Protocol, runtime_checkable

from evalplane.domain.trials import Task


@runtime_checkable
class HasStatements(Protocol):
    """A taskset may have this too. The web view then shows the prompt of a trial that asked no model."""

    def statement(self, task: Task) -> str: ...
