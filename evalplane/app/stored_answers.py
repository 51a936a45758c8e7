"""Another run's tasks and answers, as the input of a new run."""

from typing import NamedTuple

from evalplane.domain.calls import CallHistory
from evalplane.domain.interface import AgentTaskset, Dataset, Taskset
from evalplane.domain.runs import Run
from evalplane.domain.trials import Answer, Task
from evalplane.grading.contest.taskset import ContestTaskset


class StoredAnswers(NamedTuple):
    run: Run
    dataset: Dataset
    answers: dict[str, list[Answer | None]]  # None for a trial that never got one
    described_by: Run  # the run itself, or the source of a regrade that does not say what gave its answers
    calls: CallHistory


def extracted_anew(taskset: Taskset, task: Task, answer: Answer, *, sanitize: bool) -> Answer:
    """Extracts the code again with this version's extractor. A program that the samples file gave is unchanged."""
    if isinstance(taskset, AgentTaskset):
        return answer
    if isinstance(taskset, ContestTaskset) and answer.text == answer.code and not answer.calls:
        return taskset.extract_again(task, answer, sanitize=False)
    if sanitize or answer.continues_prompt or answer.text == answer.code:
        return taskset.extract_again(task, answer, sanitize=sanitize)
    return answer  # The file gave the program beside the reply.
