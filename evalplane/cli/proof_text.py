"""The results of `verify` and `replay` as lines of text."""

from collections import Counter
from collections.abc import Iterator, Sequence

from evalplane.domain.proofs import Cause, Change, Finding, Outcome, RunReplay, Verification
from evalplane.domain.text import counted, printable, shorten
from evalplane.reports import phrases, terminal
from evalplane.reports.terminal import difference_lines

_FINDINGS_LISTED = 40
_CHANGES_LISTED = 1000
_MEANINGS: dict[Cause, str] = {
    "flaky": "the program's verdict varies from one try to the next",
    "environment": "the same at every try, but the grader, sandbox, Python or limits are not the run's",
    "limits": "the same at every try, and it turns on time or memory, which differ between machines",
    "mismatch": "the same at every try, in the run's own environment: the answer does not earn the stored verdict",
    "not_graded": "grading failed here, so nothing is known",
}


def _finding_lines(findings: Sequence[Finding]) -> Iterator[str]:
    yield from (f"FAILED {finding}" for finding in findings[:_FINDINGS_LISTED])
    if len(findings) > _FINDINGS_LISTED:
        yield phrases.not_shown(len(findings) - _FINDINGS_LISTED, "findings", "`--json`")


def verification_lines(result: Verification, name: str, wanted: str | None) -> Iterator[str]:
    if not (result.ok and result.report):
        yield from _finding_lines(result.findings)
        yield f"{name} does not verify: {counted(len(result.findings), 'finding')}"
        return
    yield from terminal.outcome(result.report)
    yield ""
    yield from (f"not checked: {text}" for text in result.unchecked)
    yield "not checked: that the answers earn these verdicts. `evalplane replay` does that."
    if result.digest:
        yield f"root digest: {result.digest}" + (
            ", as asked for" if wanted else ". Hold it to a published one with --digest."
        )
    digests = "every digest holds, and " if result.digest else ""
    yield f"{name} verifies: {digests}every figure follows from its {counted(result.report.trials, 'trial')}"


def replay_lines(result: RunReplay) -> Iterator[str]:
    yield from _finding_lines(result.findings)
    if result.changes:
        head = ["TASK", "SAMPLE", "STORED", "REPLAYED", "CAUSE", "TRIES AS STORED", "REASON"]
        yield from terminal.table([head, *map(_row, result.changes[:_CHANGES_LISTED])])
        if len(result.changes) > _CHANGES_LISTED:
            yield phrases.not_shown(len(result.changes) - _CHANGES_LISTED, "changes", "`--json`")
        causes = Counter(change.cause for change in result.changes)
        yield from (f"{number:,} {cause}: {_MEANINGS[cause]}" for cause, number in causes.most_common())
    if result.environment:
        yield "the environment differs (the run's -> here):"
        yield from difference_lines(result.environment)
    yield from (f"not checked: {text}" for text in result.unchecked)
    if result.recorded:
        yield f"recorded, and not graded again: {phrases.recorded(result.recorded)}"
    if result.without_verdict:
        yield f"without a capability verdict: {counted(result.without_verdict, 'trial')}"
    if not result.replayed:
        yield f"run {result.run_id}: no verdict could be replayed, so its score is not confirmed"
        return
    stored, replayed = (
        phrases.estimate(score, result.metric) for score in (result.stored_score, result.replayed_score)
    )
    yield f"{result.reward} {result.metric}: {stored} as stored, {replayed} as replayed"
    yield f"run {result.run_id}: {len(result.changes):,} of {counted(result.replayed, 'replayed verdict')} changed"


def _row(change: Change) -> list[str]:
    def text(outcome: Outcome) -> str:
        rewards = phrases.figures(outcome.rewards)
        detail = f" ({rewards})" if change.stored.status == change.replayed.status else ""
        return printable(outcome.status + detail)

    reason = shorten(printable(change.replayed.reason), 60)
    as_stored = f"{change.tries_as_stored} of {change.tries}"
    return [
        change.task_id,
        str(change.sample),
        text(change.stored),
        text(change.replayed),
        change.cause,
        as_stored,
        reason,
    ]
