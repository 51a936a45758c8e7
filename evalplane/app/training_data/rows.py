"""Chooses the trials to learn from, and writes them as rows for TRL's trainers."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, BinaryIO, Literal, NamedTuple

from evalplane.app.training_data.conversations import Conversation, UnusableTrial, chat_messages, recorded_conversations
from evalplane.domain.base import json_digest
from evalplane.domain.errors import BadInput, InfraFault
from evalplane.domain.failures import Status
from evalplane.domain.models import Generation
from evalplane.domain.text import counted
from evalplane.domain.trials import Answer, TrialRecord
from evalplane.grading.packed.taskset import PackedTaskset
from evalplane.grading.solvers import build_request
from evalplane.reports.reader import RunReader
from evalplane.reports.trial_table import encodable

TrainingFormat = Literal["sft", "pairs"]

# The model ended these replies itself. After any other flag, it is not known how the answer would have gone on.
_FLAGS_OF_WHOLE_REPLIES = {"empty", "refused"}


class _Example(NamedTuple):
    sample: int
    reward: float
    is_good: bool
    conversations: Sequence[Conversation]


class TrainingData:
    """A trial is good if it passed, or scored the full reward. `min_reward` replaces both rules."""

    def __init__(self, reader: RunReader, kind: TrainingFormat, min_reward: float | None) -> None:
        if reader.run.manifest.is_audit:
            raise BadInput(f"{reader.name} is an audit, which has no answers. `audit --cleaned` writes its sound rows.")
        reader.taskset.for_rewards()  # A taskset whose licence bars training refuses this.
        self._reader, self._kind, self._min_reward = reader, kind, min_reward
        self.rows = 0
        self.left_out = Counter[str]()

    @property
    def summary(self) -> str:
        return ", ".join(f"{counted(count, 'trial')} {why}" for why, count in self.left_out.most_common())

    def write(self, file: BinaryIO) -> None:
        """Raises BadInput if there is no row, since a trainer's error for an empty file does not say why."""
        make_rows = self._sft_rows if self._kind == "sft" else self._pair_rows
        for task_id, records in groupby(self._reader.records(), lambda record: record.task_id):
            for row in make_rows(self._examples(records)):
                file.write(json.dumps(encodable(row | {"task_id": task_id})).encode() + b"\n")
                self.rows += 1
        if not self.rows:
            raise BadInput(f"{self._reader.name} has nothing to train on: {self.summary or 'no trial has finished'}")

    def _examples(self, records: Iterable[TrialRecord]) -> list[_Example]:
        examples = []
        for record in records:
            try:
                examples.append(self._example(record))
            except UnusableTrial as cause:
                self.left_out[str(cause)] += 1
        return examples

    def _example(self, record: TrialRecord) -> _Example:
        verdict, answer, headline = record.verdict, record.answer, self._reader.run.manifest.rewards[-1]
        if record.damage or not answer or not verdict.status.is_capability:
            raise UnusableTrial("without a verdict on the answer")
        reward = verdict.rewards.get(headline, float(verdict.status is Status.PASSED))
        if self._min_reward is None:
            is_good = verdict.status is Status.PASSED or (verdict.status is Status.SCORED and reward >= 1)
        else:
            is_good = reward >= self._min_reward
        if not is_good and self._kind == "sft":
            raise UnusableTrial("below the reward" if verdict.status is Status.SCORED else "that failed")
        flags = {*answer.flags, *(flag for trace in answer.traces if trace.for_training for flag in trace.flags)}
        if flags - _FLAGS_OF_WHOLE_REPLIES:
            raise UnusableTrial("cut short")
        if flags and is_good:
            raise UnusableTrial("whose last reply is empty or refused")
        conversations = recorded_conversations(answer) or [self._with_default_prompt(record.task_id, answer)]
        return _Example(record.sample, reward, is_good, conversations)

    def _with_default_prompt(self, task_id: str, answer: Answer) -> Conversation:
        """A samples file has no prompts, so its answers get the one that `evalplane run` would send."""
        taskset = self._reader.taskset
        if isinstance(taskset, PackedTaskset) or not taskset.fits_one_reply or answer.traces:
            raise UnusableTrial("without a recorded conversation")
        task = self._reader.task(task_id)
        try:
            request = build_request(taskset, task, taskset.model_spec("", Generation(), 1))
        except InfraFault:
            raise UnusableTrial("whose task has no prompt") from None
        text = answer.code if answer.continues_prompt or answer.text is None else answer.text
        return Conversation(chat_messages(request.messages), [{"role": "assistant", "content": text}])

    def _distinct(self, examples: Iterable[_Example]) -> Iterator[_Example]:
        seen = set()
        for example in examples:
            digest = json_digest(example.conversations)
            if digest in seen:
                self.left_out["repeating an earlier one"] += 1
            else:
                seen.add(digest)
                yield example

    def _sft_rows(self, examples: Sequence[_Example]) -> Iterator[dict[str, Any]]:
        for example in self._distinct(examples):
            for prompt, completion, tools in example.conversations:
                is_text = isinstance(prompt, str)
                row = {"prompt": prompt, "completion": completion} if is_text else {"messages": [*prompt, *completion]}
                yield row | self._tools_column(tools) | {"sample": example.sample, "reward": example.reward}

    def _pair_rows(self, examples: Sequence[_Example]) -> Iterator[dict[str, Any]]:
        """Uses each trial at most once: the best with the worst, and so on. Good trials come first, so that a reply
        which both passed and failed, on flaky tests, is never rejected."""
        by_prompt: dict[str, list[_Example]] = defaultdict(list)
        for example in self._distinct(sorted(examples, key=lambda example: (not example.is_good, -example.reward))):
            first, *others = example.conversations
            if others:
                self.left_out["with several conversations"] += 1
            else:
                by_prompt[json_digest(first.prompt, first.tools)].append(example)
        for group in by_prompt.values():
            ends = zip(group, reversed(group), strict=True)
            pairs = [(best, worst) for best, worst in ends if best.is_good and not worst.is_good]
            if len(group) > 2 * len(pairs):
                self.left_out["without a partner"] += len(group) - 2 * len(pairs)
            for chosen, rejected in pairs:
                prompt, completion, tools = chosen.conversations[0]
                row = {"prompt": prompt, "chosen": completion, "rejected": rejected.conversations[0].completion}
                samples = {"chosen_sample": chosen.sample, "rejected_sample": rejected.sample}
                rewards = {"chosen_reward": chosen.reward, "rejected_reward": rejected.reward}
                yield row | self._tools_column(tools) | samples | rewards

    def _tools_column(self, tools: Sequence[dict[str, Any]]) -> dict[str, Any]:
        return {"tools": json.dumps(tools)} if self._reader.run.manifest.agents else {}
