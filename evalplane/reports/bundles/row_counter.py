"""Computes a report from rows alone. `export` and `verify` both use it."""

from collections.abc import Iterable, Sequence
from itertools import accumulate

from evalplane.domain.calls import CallRow
from evalplane.domain.report import Report
from evalplane.domain.trials import Attempt
from evalplane.reports.bundles.contents import Contents, Listed, Slot
from evalplane.reports.bundles.ledger import count_setbacks, sum_model_use
from evalplane.reports.tally import Tally


class TrialNumbers:
    """Numbers a run's planned trials, by task and then by sample."""

    def __init__(self, tasks: Sequence[Listed]) -> None:
        starts = list(accumulate((task.trials for task in tasks), initial=0))
        self._spans = {task.task_id: (start, task.trials) for task, start in zip(tasks, starts, strict=False)}
        self.total = starts[-1]

    def number(self, task_id: str, sample: int) -> int | None:
        start, trials = self._spans.get(task_id, (0, 0))
        return start + sample if 0 <= sample < trials else None


class RowCounter:
    """Builds a report from rows: call `add` for every slot, then `report` with the attempts and calls."""

    def __init__(self, contents: Contents) -> None:
        self._contents, self._trial_numbers = contents, TrialNumbers(contents.tasks)
        self.tally = Tally(contents.run.manifest, {task.task_id: task.trials for task in contents.tasks})
        self._judged = bytearray()

    def add(self, slot: Slot) -> None:
        self._judged.append(bool(slot.record and slot.record.verdict.status.is_capability))
        if slot.record:
            self.tally.add(slot.record)

    def report(self, attempts: Iterable[Attempt], calls: Iterable[CallRow]) -> Report:
        contents = self._contents
        setbacks = count_setbacks(attempts, self._was_judged) if contents.has_attempts else None
        model = sum_model_use(calls, contents.reported_model, contents.run, contents.other_roles)
        return self.tally.report(contents.run, model, contents.description, setbacks)

    def _was_judged(self, task_id: str, sample: int) -> bool:
        place = self._trial_numbers.number(task_id, sample)
        return place is not None and bool(self._judged[place])
