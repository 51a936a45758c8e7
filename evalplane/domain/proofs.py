"""What `verify` and `replay` find."""

from typing import Literal

from pydantic import Field

from evalplane.domain.base import Frozen
from evalplane.domain.comparison import ManifestDifference
from evalplane.domain.failures import Status
from evalplane.domain.report import Estimate, Report

# A `claim` is a statement in the manifest that the rows do not support. A `figure` is such a number in the report.
FindingKind = Literal["format", "digest", "task", "trial", "answer", "verdict", "claim", "figure"]
Cause = Literal["flaky", "environment", "limits", "mismatch", "not_graded"]


class Finding(Frozen):
    kind: FindingKind
    file: str
    text: str
    task_id: str | None = None
    sample: int | None = None

    def __str__(self) -> str:
        sample = "" if self.sample is None else f", sample {self.sample}"
        trial = "" if self.task_id is None else self.task_id + sample
        return ": ".join(filter(None, [self.file, trial, self.text]))


class Verification(Frozen):
    format_version: Literal[1] = 1
    ok: bool
    digest: str | None = Field(description="The root digest. A run folder has none.")
    findings: list[Finding] = Field(description="It stops looking after a thousand.")
    unchecked: list[str] = Field(description="What these files cannot show.")
    report: Report | None = Field(description="As recomputed from the rows. Null if they cannot be read.")


class Outcome(Frozen):
    status: Status
    rewards: dict[str, float]
    reason: str


class Change(Frozen):
    task_id: str
    sample: int
    cause: Cause
    stored: Outcome
    replayed: Outcome
    tries: int
    tries_as_stored: int


class RunReplay(Frozen):
    format_version: Literal[1] = 1
    ok: bool = Field(description="Some verdicts were replayed, none changed, and there is no finding.")
    run_id: str
    digest: str | None = Field(description="Of a bundle.")
    replayed: int
    recorded: int = Field(description="Verdicts that needed a judge or a live box, and were not graded again.")
    without_verdict: int
    changes: list[Change]
    environment: list[ManifestDifference] = Field(description="`baseline` is the run's, and `candidate` is here.")
    reward: str
    metric: str
    stored_score: Estimate
    replayed_score: Estimate
    findings: list[Finding]
    unchecked: list[str]
