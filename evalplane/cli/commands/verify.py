"""`verify`."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

from evalplane.app import run_names
from evalplane.app.foreign_runs import audited
from evalplane.app.graders import grader_notice
from evalplane.app.notices import notify
from evalplane.app.settings import load_settings
from evalplane.cli import report_text
from evalplane.cli.exits import INCOMPLETE, OK
from evalplane.domain.errors import BadInput
from evalplane.domain.proofs import Finding, Verification
from evalplane.domain.text import counted, printable, shorten
from evalplane.reports.bundles.rows import SUMS
from evalplane.reports.bundles.run_from_files import RunFromFiles
from evalplane.reports.run_folder import as_json as json_text

_FINDINGS_LISTED = 40


def verify(name: str, digest: str | None, as_json: bool) -> int:
    wanted = parse_digest(digest)
    where = run_names.named_files(name)
    if where is None:
        raise BadInput(f"there is no bundle or run folder {shorten(name)!r}. `evalplane export RUN` makes a bundle.")
    with ExitStack() as stack:
        file_run = audited(where, name, stack, load_settings())
        hold_to_digest(file_run, wanted)
    result = file_run.verification()
    if file_run.is_counted and (notice := grader_notice(file_run.run)):
        notify(notice)
    print(json_text(result).rstrip() if as_json else "\n".join(map(printable, _lines(result, name, wanted))))
    return OK if result.ok else INCOMPLETE


def parse_digest(text: str | None) -> str | None:
    if text is None:
        return None
    if not re.fullmatch(r"[0-9a-f]{64}", digest := text.strip().lower().removeprefix("sha256:")):
        raise BadInput("--digest takes the 64 hexadecimal digits that `evalplane export` printed")
    return digest


def hold_to_digest(file_run: RunFromFiles, wanted: str | None) -> None:
    if wanted and not file_run.has_digest:
        raise BadInput(f"--digest is for a bundle, and {file_run.name} is a run folder")
    if wanted and file_run.digest != wanted:
        file_run.note("digest", SUMS, f"the root digest is {file_run.digest}, and not the {wanted} that was asked for")


def finding_lines(findings: Sequence[Finding]) -> Iterator[str]:
    yield from (f"FAILED {finding}" for finding in findings[:_FINDINGS_LISTED])
    if len(findings) > _FINDINGS_LISTED:
        yield f"and {len(findings) - _FINDINGS_LISTED:,} more, with --json"


def _lines(result: Verification, name: str, wanted: str | None) -> Iterator[str]:
    if not (result.ok and result.report):
        yield from finding_lines(result.findings)
        yield f"{name} does not verify: {counted(len(result.findings), 'finding')}"
        return
    yield from report_text.outcome(result.report)
    yield ""
    yield from (f"not checked: {text}" for text in result.unchecked)
    yield "not checked: that the answers earn these verdicts. `evalplane replay` does that."
    if result.digest:
        yield f"root digest: {result.digest}" + (
            ", as asked for" if wanted else ". Hold it to a published one with --digest."
        )
    digests = "every digest holds, and " if result.digest else ""
    yield f"{name} verifies: {digests}every figure follows from its {counted(result.report.trials, 'trial')}"
