"""What an audit can find."""

from typing import NamedTuple


class FindingKind(NamedTuple):
    title: str  # starts a verdict's reason
    note: str  # follows "12 tasks" in a report
    is_defect: bool = True


# In the order in which a verdict names them.
KINDS = {
    "no_tests": FindingKind("it has no usable tests", "without usable tests"),
    "broken_tests": FindingKind("its tests cannot run", "whose tests or checker cannot run"),
    "flaky": FindingKind("its verdict is flaky", "whose reference passes only sometimes"),
    "reference_fails": FindingKind("no reference passes", "on which no reference passes"),
    "references_disagree": FindingKind("its references disagree", "whose references print different answers"),
    "trivial_program": FindingKind("a trivial program passes", "that a trivial program passes"),
    "only_prompt_tests": FindingKind("its tests are all in the prompt", "whose tests are all in the prompt"),
    "incomplete_tests": FindingKind("its row has only a part of its tests", "with only a part of the problem's tests"),
    "several_answers": FindingKind("it has several right answers", "with several right answers and no checker"),
    "interactive": FindingKind("it is interactive", "with a dialogue that fixed tests cannot judge"),
    "weak_tests": FindingKind("its tests are weak", "whose tests catch few mutants"),
    "near_time_limit": FindingKind("it is near its time limit", "whose reference needs over half the time limit"),
    "benchmark_copy": FindingKind("it copies a benchmark's problem", "copied from a benchmark"),
    "duplicate": FindingKind("it is a duplicate", "repeating an earlier one"),
    "stale_reference": FindingKind("a reference fails", "with a reference that fails while others pass", False),
    "no_reference": FindingKind("it has no reference", "with no reference to try", False),
    "always_solved": FindingKind("every rollout passes", "that every rollout solves", False),
    "never_solved": FindingKind("no rollout passes", "that no rollout solves", False),
}


class AuditFinding(NamedTuple):
    kind: str
    evidence: str

    def __str__(self) -> str:
        return ": ".join(filter(None, [KINDS[self.kind].title, self.evidence]))
