"""Turns a batch's results into the answers that a live run would have stored. A failed request has no answer."""

import re
import tempfile
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from evalplane.app.batch_ids import BatchId, BatchStamp, is_request, selection_key, task_key
from evalplane.app.notices import notify
from evalplane.app.prompt_source import PromptSource
from evalplane.domain.calls import SHARED, CallHistory, CallRow
from evalplane.domain.datasets import Dataset
from evalplane.domain.errors import BadInput
from evalplane.domain.models import Api, ModelCall, ModelSpec, Reply, TokenUsage
from evalplane.domain.runs import MAX_TRIALS, RunSpec
from evalplane.domain.text import counted, printable, shorten
from evalplane.domain.trials import Answer, Task
from evalplane.domain.user_files import Row, read_rows
from evalplane.executor.gateway.batch_lines import body_as_sent, for_batch, read_result
from evalplane.executor.gateway.dialects import MISSING_FIELDS
from evalplane.executor.gateway.faults import Fault
from evalplane.executor.gateway.requests import request_body, trial_seed
from evalplane.grading.solvers import answer_from_call
from evalplane.grading.taskset import Taskset

_NUMBERED = re.compile(r"(.+?)[-_#:|/ ]{1,2}(?:sample[-_]?)?([0-9]{1,7})")
_SAME_FLAGS = "Give the flags that `evalplane prompts` had for"

# Orders a task's samples: the number in the request's id, and the choice where that number does not count choices.
_Place = tuple[int, int]


class _StoredReply(NamedTuple):
    where: str
    offset: int
    length: int
    api: Api
    usage: TokenUsage | None
    is_shared: bool  # It is not the first choice of its request.


class BatchResults:
    """Reads the files at once, and keeps the replies on disk.

    The ids are those of `evalplane prompts`, or else a task's id with an optional number.
    """

    def __init__(self, files: Sequence[Path], spec: RunSpec, taskset: Taskset[Any], dataset: Dataset) -> None:
        self._name = str(files[0] if len(files) == 1 else files[0].parent)
        self._spec, self._taskset, self._source, self._tasks = spec, taskset, PromptSource(taskset), dataset.tasks
        self._by_key = {task_key(task_id): task_id for task_id in dataset.tasks}
        self._by_name = {name: task_id for task_id in dataset.tasks for name in (task_id.replace("/", "_"), task_id)}
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115 - It lives as long as this object.
        weakref.finalize(self, self._spool.close)
        self._replies: dict[str, dict[_Place, _StoredReply]] = defaultdict(dict)
        self._faults: dict[str, dict[_Place, list[tuple[str, str]]]] = defaultdict(lambda: defaultdict(list))
        self._prompt_keys: dict[str, str] = {}
        self._models: Counter[str] = Counter()
        self._stamp: BatchStamp | None = None
        self._api: Api = "chat"
        self._first_line = self._first_fault = ""
        self._is_base = self._opens_reasoning = False
        for path in files:
            for row in read_rows(path):
                self._add(row)
        if not self._replies:
            raise BadInput(f"{self._name}: no request succeeded. {self._first_fault or 'It holds only prompts.'}")
        self._settings = self._model_settings()
        self.model = self._proven_model()

    def narrowed(self, dataset: Dataset) -> Dataset:
        """The dataset with only the batch's tasks, if the batch has a line for each task that it was asked for."""
        seen = self._replies.keys() | self._faults.keys()
        if self._stamp and selection_key(seen) != self._stamp.selection:
            return dataset
        kept = seen.union(self._spec.tasks)
        return Dataset(dataset.info, {task_id: task for task_id, task in dataset.tasks.items() if task_id in kept})

    def answers(self, dataset: Dataset) -> Iterator[tuple[str, Answer | None]]:
        """Yields an answer for each trial that was asked for. It is None where the files have no line."""
        missing = trials = 0
        for task_id in self._asked_tasks(dataset):
            task = dataset.tasks[task_id]
            for sample, place in enumerate(self._places(task_id)):
                trials, missing = trials + 1, missing + (place not in self._replies[task_id])
                yield task_id, self._answer(task, sample, place)
        if not trials:
            raise BadInput(f"{self._name}: holds no samples for the tasks that pass the filters")
        if missing and not self._spec.shard:
            cause = f" The first failure: {self._first_fault}" if self._first_fault else ""
            notify(f"{missing:,} of {counted(trials, 'trial')} have no reply, and count as missing, not wrong.{cause}")

    def calls(self) -> CallHistory:
        def rows() -> Iterator[CallRow]:
            for task_id in self._replies.keys() | self._faults.keys():
                for sample, place in enumerate(self._places(task_id)):
                    trial = {"task_id": task_id, "sample": sample, "input_tokens": 0, "output_tokens": 0}
                    for cause, _ in self._faults.get(task_id, {}).get(place, ()):
                        yield CallRow.model_validate({**trial, "outcome": cause, "is_reserved": False})
                    stored = self._replies.get(task_id, {}).get(place)
                    if stored:
                        outcome = {"outcome": SHARED if stored.is_shared else "ok", "is_reserved": False}
                        tokens = stored.usage.model_dump(include=set(CallRow.model_fields)) if stored.usage else {}
                        yield CallRow.model_validate({**trial, **outcome, **tokens})

        return CallHistory(rows, next(iter(self._models), None))

    def _add(self, row: Row) -> None:
        where, fields = row
        if is_request(fields.keys()):
            return  # A folder may hold the prompts beside the results.
        task_id, number = self._identify(row)
        try:
            result = read_result(fields)
        except Fault as fault:
            message = printable(shorten(str(fault), 500))
            self._faults[task_id][number, 0].append((fault.cause, message))
            self._first_fault = self._first_fault or f"{where}: {message}"
            return
        self._api, self._is_base = result.api, self._is_base or result.is_completion
        for index, reply in result.replies.items():
            place = (number + index, 0) if self._stamp else (number, index)
            if place[0] >= (self._stamp.repeats if self._stamp else MAX_TRIALS):
                raise BadInput(f"{where}: has more samples than `evalplane prompts` asked for")
            earlier = self._replies[task_id].get(place)
            if earlier:
                raise BadInput(f"{where}: a second reply to the request that {earlier.where} answers. Keep one.")
            data = reply.for_record().to_bytes()
            offset = self._spool.tell()
            self._spool.write(data)
            self._replies[task_id][place] = _StoredReply(where, offset, len(data), result.api, reply.usage, index > 0)
            self._opens_reasoning = self._opens_reasoning or reply.has_closing_tag_alone
            if reply.model:
                self._models[reply.model] += 1
            if len(self._models) > 1:
                first, second = (shorten(name) for name in self._models)
                raise BadInput(f"{where}: a reply of {second!r}, after replies of {first!r}. A run has one model.")

    def _identify(self, row: Row) -> tuple[str, int]:
        """The task and the sample's number."""
        where, text = row.where, row.fields.get("custom_id")
        if not (isinstance(text, str) and row.fields.keys() & {"response", "result", "error"}):
            raise BadInput(f'{where}: a batch\'s result needs "custom_id", and "response" or "result"')
        ours = BatchId.parse(text)
        if not self._first_line:
            self._first_line, self._stamp = where, ours.stamp if ours else None
        if (ours.stamp if ours else None) != self._stamp:
            raise BadInput(f"{where}: is from a batch with other tasks or settings than {self._first_line}")
        if not ours:
            return self._named_task(where, text)
        task_id = self._by_key.get(ours.task)
        if task_id is None:
            raise BadInput(f"{where}: {text} is for a task that this dataset lacks. {_SAME_FLAGS} the tasks.")
        if task_id not in self._prompt_keys:
            self._prompt_keys[task_id] = self._source.prompt_key(self._tasks[task_id])
        if ours.prompt != self._prompt_keys[task_id]:
            raise BadInput(f"{where}: answers another prompt than {task_id} has here. {_SAME_FLAGS} the taskset.")
        return task_id, ours.sample

    def _named_task(self, where: str, text: str) -> tuple[str, int]:
        if text in self._by_name:
            return self._by_name[text], 0
        found = _NUMBERED.fullmatch(text) if len(text) < 1000 else None
        if found and found[1] in self._by_name:
            return self._by_name[found[1]], int(found[2])
        example = next(iter(self._tasks))
        raise BadInput(
            f"{where}: the custom_id {shorten(text)!r} names no task. It should come from `evalplane prompts`, "
            f"or be a task's id with an optional number, such as {example}-0."
        )

    def _model_settings(self) -> ModelSpec:
        """The settings by this command's flags. Only the stop strings among them can still change an answer."""
        stamp, generation = self._stamp, self._spec.generation
        is_base = stamp.is_base if stamp else self._is_base
        if is_base:
            generation = generation.model_copy(update={"preset": "base"})
        name = printable(shorten(next(iter(self._models), "unknown"), 500))
        model = self._taskset.model_spec(name, generation, stamp.repeats if stamp else 1)
        return for_batch(model, generation, self._api)

    def _proven_model(self) -> ModelSpec | None:
        """The settings, if the ids show that the requests had them."""
        if not self._stamp:
            return None
        own = BatchStamp.for_run([], self._stamp.repeats, self._settings)
        if (own.stop, own.is_base) != (self._stamp.stop, self._stamp.is_base):
            raise BadInput(f"{self._name}: its prompts had other stop strings. {_SAME_FLAGS} the prompt and sampling.")
        if own.settings != self._stamp.settings:
            notify(
                "the prompts had other settings than this command, so the manifest names no model or sampling. "
                "To record them, repeat the flags for the prompt and sampling that `evalplane prompts` had."
            )
            return None
        return self._settings

    def _asked_tasks(self, dataset: Dataset) -> list[str]:
        """A task whose requests all failed may have no line, and must not silently leave the run."""
        stamp, seen = self._stamp, self._replies.keys() | self._faults.keys()
        if not stamp or selection_key(seen) == stamp.selection:
            return [task_id for task_id in dataset.tasks if task_id in seen]
        first_tasks = list(dataset.tasks)[: stamp.tasks], list(self._tasks)[: stamp.tasks]
        for asked in (set(self._spec.tasks), *map(set, first_tasks)):
            if selection_key(asked) == stamp.selection and asked >= seen:
                return [task_id for task_id in dataset.tasks if task_id in asked]
        raise BadInput(
            f"{self._name}: has lines for {len(seen):,} of the {counted(stamp.tasks, 'task')} that it was asked for, "
            f"and does not say which the others are. {_SAME_FLAGS} the tasks."
        )

    def _places(self, task_id: str) -> list[_Place]:
        if self._stamp:
            return [(sample, 0) for sample in range(self._stamp.repeats)]
        return sorted(self._replies.get(task_id, {}).keys() | self._faults.get(task_id, {}).keys())

    def _answer(self, task: Task, sample: int, place: _Place) -> Answer | None:
        stored, faults = self._replies[task.id].get(place), self._faults[task.id].get(place)
        if not stored:
            error = {"error": f"the batch's request failed: {faults[-1][1]}"} if faults else None
            return Answer(text=None, code="", unfinished=True, logs=error) if error else None
        self._spool.seek(stored.offset)
        reply, model = Reply.from_bytes(self._spool.read(stored.length)), self._settings
        # A live run asks the server whether its template opens the reasoning. Here the other replies show it.
        if self._opens_reasoning and model.preset != "base" and reply.may_be_draft:
            reply = reply.model_copy(update={"is_draft": True})
        request = self._source.request(task, model)
        body = request_body(model, request, trial_seed(model, task.id, sample)) if self.model else {}
        sent = body and body_as_sent(stored.api, body)
        not_sent = tuple(name for name in MISSING_FIELDS[stored.api] if name in body)
        call = ModelCall(request=sent, reply=reply, latency_seconds=0, api=stored.api, not_sent=not_sent)
        answer = answer_from_call(call, model, request)
        return self._taskset.with_code(task, answer, sanitize=self._spec.sanitize is not False)
