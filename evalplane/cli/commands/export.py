"""`export`."""

import json
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from evalplane.app import run_names
from evalplane.domain.errors import BadInput, StopRun
from evalplane.domain.text import counted, printable, size_text
from evalplane.reports.bundles.archive import Unreadable
from evalplane.reports.bundles.bundle import Bundle
from evalplane.reports.bundles.writer import bundle_blocks


def export(name: str, output: Path | None, server: str | None, *, with_tasks: bool, as_json: bool) -> None:
    with run_names.open_run(name, server) as opened:
        run = opened.run
        path = output or Path(f"{run.id}.zip")
        if os.path.lexists(path) and not (os.path.isfile(path) and _root_digest(path)):
            raise BadInput(f"{path} is not a bundle, and would be replaced. Name another file.")
        with _whole_or_not_at_all(path, bundle_blocks(opened, with_tasks=with_tasks)) as written:
            digest = _root_digest(written)
            if not digest:
                raise StopRun("the bundle broke off while it was written")
    size, pending = path.stat().st_size, run.manifest.trials - run.committed
    if as_json:
        print(json.dumps({"run_id": run.id, "path": str(path), "digest": digest, "bytes": size, "pending": pending}))
        return
    unfinished = f", with {counted(pending, 'trial')} pending" if pending else ""
    print(
        f"run {run.id} is in {printable(str(path))} ({size_text(size)}){unfinished}. Its root digest:", file=sys.stderr
    )
    print(digest)


def _root_digest(path: Path) -> str | None:
    with ExitStack() as stack:
        try:
            return Bundle(path, str(path), stack, sys.maxsize).root_digest()
        except (BadInput, Unreadable):
            return None


@contextmanager
def _whole_or_not_at_all(path: Path, blocks: Iterable[bytes]) -> Iterator[Path]:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("xb") as file:
            file.writelines(blocks)
        yield partial
        partial.replace(path)
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}") from None
    finally:
        if os.path.lexists(partial):
            partial.unlink()
