"""Writes the requests of a model's run as a batch file, for a machine or a service that evalplane cannot call."""

import json
from collections.abc import Iterator
from typing import Any

from evalplane.app import downloads
from evalplane.app.batch_ids import BatchId, BatchStamp, task_key
from evalplane.app.endpoints import check_api
from evalplane.app.plan import take_shard, tasks_to_ask
from evalplane.app.prompt_source import PromptSource
from evalplane.app.settings import Settings
from evalplane.domain.errors import BadInput
from evalplane.domain.runs import RunSpec
from evalplane.executor.gateway.batch_lines import for_batch, request_line
from evalplane.executor.gateway.requests import request_body, trial_seed
from evalplane.grading.registry import taskset_to_plan


class BatchPrompts:
    """The requests that a live run of `spec` would send, with the same seeds."""

    def __init__(self, spec: RunSpec, settings: Settings) -> None:
        if not spec.model:
            raise BadInput("name the model that the requests are for, with -m MODEL")
        check_api(spec.endpoint, spec.generation)
        cache = downloads.open_cache(settings)
        taskset = taskset_to_plan(spec, cache)
        self._source, self._api = PromptSource(taskset), spec.endpoint.api or "chat"
        whole, repeats = tasks_to_ask(spec, taskset, cache), spec.repeats or 1
        self._model = for_batch(taskset.model_spec(spec.model, spec.generation, repeats), spec.generation, self._api)
        if self._api == "messages" and self._model.max_tokens is None:
            raise BadInput("the messages API needs a limit on each reply: give --max-tokens")
        self._stamp = BatchStamp.for_run([task.id for task, _ in whole], repeats, self._model)
        self.tasks = [task for task, _ in take_shard(whole, spec.shard)[0]]
        self._group = spec.endpoint.samples_per_request if self._api == "chat" else 1
        self.trials, self.requests = len(self.tasks) * repeats, len(self.tasks) * len(range(0, repeats, self._group))

    def lines(self) -> Iterator[str]:
        """A task's requests are next to each other, so that a server can reuse its prompt's cache."""
        model, repeats = self._model, self._stamp.repeats
        for task in self.tasks:
            request, prompt_key = self._source.request(task, model), self._source.prompt_key(task)
            for sample in range(0, repeats, self._group):
                body: dict[str, Any] = request_body(model, request, trial_seed(model, task.id, sample))
                choices = min(self._group, repeats - sample)
                if choices > 1:
                    body["n"] = choices
                custom_id = BatchId(task_key(task.id), prompt_key, sample, self._stamp).text(task.id)
                yield json.dumps(request_line(custom_id, self._api, body)) + "\n"
