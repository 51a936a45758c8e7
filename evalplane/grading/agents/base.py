"""Behaviour that all tasksets for agents share."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from evalplane.domain.boxes import BoxOutOfMemory
from evalplane.domain.config_files import explain_error
from evalplane.domain.errors import BadInput, BoxLost, InfraFault
from evalplane.domain.interface import Dataset, Download, Sample
from evalplane.domain.limits import Limits
from evalplane.domain.models import Generation, ModelSpec
from evalplane.domain.report import Report
from evalplane.domain.runs import Run
from evalplane.domain.text import shorten
from evalplane.domain.traces import Message
from evalplane.domain.trials import Answer, Task, TrialRecord
from evalplane.grading.agents.rubrics import Rubric
from evalplane.grading.prompts import with_defaults

MAIN_BOX = "main"
REWARD = "reward"
BY_REFERENCE = "by_reference"  # a key in `Answer.state` that marks the reference's answers
BROKE_GRADING = "broke_grading"
TRIAL_NOTES = {BROKE_GRADING: "failed because the agent broke its box or its grading, which works in a fresh box"}

OptionsT = TypeVar("OptionsT", bound=BaseModel)


class AgenticTaskset:
    name: str
    rubric: Rubric | None = None
    downloads: Sequence[Download] = ()
    bundled_samples: Path | None = None
    upstream_names: Sequence[str] = ()

    @property
    def is_judged(self) -> bool:
        return self.rubric is not None

    @property
    def qualifiers(self) -> list[str]:
        return ["model-judged"] if self.is_judged else []

    def limits(self, given: Limits) -> Limits:
        changed = [name for name, value in given if value != getattr(Limits(), name)]
        if changed:
            raise BadInput(f"limits.{changed[0]} is for graded programs. In {self.name}, each task sets its box's own.")
        return given

    def select(self, dataset: Dataset, notify: Callable[[str], None]) -> Dataset:
        return dataset

    def read_samples(self, path: Path, dataset: Dataset, *, sanitize: bool) -> Iterator[Sample]:
        raise BadInput(f"{self.name} grades what an agent does in a box, which a samples file cannot hold")

    def model_spec(self, name: str, given: Generation, repeats: int) -> ModelSpec:
        """Sampling is left to the endpoint, since many reasoning models refuse any setting."""
        if given.preset == "base":
            raise BadInput(f"{self.name} holds a conversation, which --preset base cannot")
        defaults = {"system": "", "template": "{prompt}", "temperature": None, "top_p": None, "stop": ()}
        return with_defaults(name, given, **defaults)

    def extract_again(self, task: Task, answer: Answer, *, sanitize: bool) -> Answer:
        raise BadInput(f"--sanitize does not apply to {self.name}")

    def upstream_files(
        self, run: Run, report: Report, records: Callable[[], Iterable[TrialRecord]], task: Callable[[str], Task]
    ) -> Mapping[str, Iterable[str]]:
        return {}


@contextmanager
def setting_up() -> Iterator[None]:
    """Reports a lost or out-of-memory box as a set-up fault, since the solver has not acted in it yet."""
    try:
        yield
    except BoxLost as error:
        raise InfraFault(f"set-up: {error}", retry=error.retry) from None
    except BoxOutOfMemory as error:
        raise InfraFault(f"set-up: {error}") from None


def opening(model: ModelSpec | None, system: str, prompt: Sequence[Message]) -> list[Message]:
    """Builds the first messages. The system message is the run's, or else the prompt's, or else `system`. The run's
    template wraps the last message."""
    messages = list(prompt)
    if messages[0]["role"] == "system":
        system = messages.pop(0)["content"]
    last = messages[-1]
    if model and last["role"] == "user" and isinstance(last["content"], str):
        messages[-1] = {**last, "content": model.template.replace("{prompt}", last["content"])}
    system = (model and model.system) or system
    return [{"role": "system", "content": system}, *messages] if system else messages


def checked_options(kind: type[OptionsT], given: Mapping[str, Any], taskset: str) -> OptionsT:
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
        name = shorten(".".join(map(str, problem["loc"])))
        cause = explain_error(error)
        if problem["type"] == "extra_forbidden" and len(problem["loc"]) == 1:
            cause = f"is not an option of {taskset}, which has {', '.join(kind.model_fields) or 'none'}"
        raise BadInput(f"--option {name} {cause}") from None
