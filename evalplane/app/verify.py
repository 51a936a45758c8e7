"""Checks every digest of a bundle or a run folder, and recomputes every figure."""

import re
from contextlib import ExitStack

from evalplane.app import run_names
from evalplane.app.foreign_runs import audited
from evalplane.app.graders import grader_notice
from evalplane.app.notices import notify
from evalplane.app.settings import load_settings
from evalplane.domain.errors import BadInput
from evalplane.domain.proofs import Verification
from evalplane.domain.text import shorten
from evalplane.reports.bundles.rows import SUMS
from evalplane.reports.bundles.run_from_files import RunFromFiles


def verify(name: str, digest: str | None) -> Verification:
    wanted = parse_digest(digest)
    where = run_names.named_files(name)
    if where is None:
        raise BadInput(f"there is no bundle or run folder {shorten(name)!r}. `evalplane export RUN` makes a bundle.")
    with ExitStack() as stack:
        file_run = audited(where, name, stack, load_settings())
        check_digest(file_run, wanted)
    result = file_run.verification()
    if file_run.is_counted and (notice := grader_notice(file_run.run)):
        notify(notice)
    return result


def parse_digest(text: str | None) -> str | None:
    if text is None:
        return None
    digest = text.strip().lower().removeprefix("sha256:")
    if not re.fullmatch(r"[0-9a-f]{64}", digest):
        raise BadInput("--digest takes the 64 hexadecimal digits that `evalplane export` printed")
    return digest


def check_digest(file_run: RunFromFiles, wanted: str | None) -> None:
    if wanted and not file_run.has_digest:
        raise BadInput(f"--digest is for a bundle, and {file_run.name} is a run folder")
    if wanted and file_run.digest != wanted:
        file_run.note("digest", SUMS, f"the root digest is {file_run.digest}, and not the {wanted} that was asked for")
