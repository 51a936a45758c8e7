"""Garbage collection: removes what no run refers to. docs/design/garbage-collection.md says why it is safe."""

import re
import secrets
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from itertools import groupby

from evalplane.control_plane.artifacts import DATABASES, FILES, RUNS, SHARED, run_scope, scope_prefix
from evalplane.control_plane.bucket import Entry, Permit
from evalplane.control_plane.storage import Storage
from evalplane.control_plane.store import garbage
from evalplane.domain.errors import StopRun, Unavailable

PERMIT_SECONDS = 20
# Longer than the permit, to allow for a store that accepts a request in time but is slow to carry it out.
REMOVAL_SECONDS = 60.0

_MIN_HOLD_SECONDS = 3600.0
_FOREVER_SECONDS = 1e10  # Much more would overflow a timestamp.
_REMOVALS_AT_ONCE, _THREADS = 100, 8
_DIGEST = "[0-9a-f]{64}"


@dataclass
class Amount:
    count: int = 0
    bytes: int = 0

    def add(self, sizes: Iterable[int]) -> None:
        for size in sizes:
            self.count += 1
            self.bytes += size


@dataclass
class Removed:
    run_objects: Amount = field(default_factory=Amount)
    task_objects: Amount = field(default_factory=Amount)
    files: Amount = field(default_factory=Amount)
    reference_results: Amount = field(default_factory=Amount)


def collect(storage: Storage, *, keep_seconds: float, dry_run: bool) -> Removed:
    """Removes unreferenced data.

    `keep_seconds` protects what a run may still use: uploads, and the writes of an unfinished submission.
    """
    keep_seconds = min(keep_seconds, _FOREVER_SECONDS)
    search = garbage.Search(dry_run, max(keep_seconds, _MIN_HOLD_SECONDS), keep_seconds, scope_prefix(FILES))
    threads = ThreadPoolExecutor(_THREADS)
    try:
        return _Collector(storage, search, threads).collect()
    finally:
        threads.shutdown(cancel_futures=True)


def obstacle(storage: Storage) -> str | None:
    """Returns why gc would fail or be unsafe here, or None. It tries an expired delete and a valid one."""
    objects, probe = storage.objects, scope_prefix("doctor") + secrets.token_hex(8)
    objects.write(probe, b"a test of the bucket")
    try:
        permit = objects.permit(PERMIT_SECONDS)
        with suppress(Unavailable):
            objects.remove_within(Permit(permit.start - timedelta(seconds=REMOVAL_SECONDS), permit.seconds, 0), probe)
        if not objects.exists(probe):
            return "the store carries out a presigned request that has expired, so run gc only while nobody submits."
        objects.remove_within(permit, probe)
    except (Unavailable, StopRun) as error:
        return f"gc cannot remove an object by a presigned request: {error}"
    finally:
        objects.remove(probe)
    return _other_database(storage)


def _other_database(storage: Storage) -> str | None:
    for page in storage.objects.pages(scope_prefix(DATABASES)):
        for key, _ in page:
            if key not in (storage.signature, scope_prefix(DATABASES)):
                return (
                    "another database has written to this bucket and prefix, and gc cannot know what its runs point "
                    "to. Check EVALPLANE_DATABASE_URL, and give each database its own EVALPLANE_S3_PREFIX. If the "
                    f"other is gone for good, remove the object {storage.address.bucket.prefix}{key}."
                )
    return None


class _Collector:
    def __init__(self, storage: Storage, search: garbage.Search, threads: ThreadPoolExecutor) -> None:
        self._database, self._objects, self._outage_timer = storage.database, storage.objects, storage.patience
        self._storage, self._search, self._threads = storage, search, threads

    def collect(self) -> Removed:
        self._check_sole_owner()
        if not self._search.dry:
            garbage.forget_the_dead(self._database, self._search)
            after: str | None = ""
            while after is not None:
                after = garbage.forget_unused_files(self._database, self._search, after)
        removed = Removed()
        removed.run_objects.add(self._run_packs())
        removed.task_objects.add(self._shared_objects(SHARED))
        removed.files.add(self._shared_objects(FILES))
        removed.reference_results.add(self._reference_results())
        return removed

    def _check_sole_owner(self) -> None:
        objection = _other_database(self._storage)
        if objection:
            raise StopRun(objection)

    def _pages(self, scope: str, name: str) -> Iterator[list[Entry]]:
        """Lists the scope's objects, skipping keys that do not match evalplane's naming pattern."""
        ours = re.compile(scope_prefix(scope) + name)
        for page in self._objects.pages(scope_prefix(scope)):
            # A database writes its signature before any object, so a check after the listing covers the whole page.
            self._check_sole_owner()
            yield [entry for entry in page if ours.fullmatch(entry.key)]

    def _run_packs(self) -> Iterator[int]:
        """Removes unused run packs and yields their sizes. Keys are never reused, so a delayed delete is harmless."""
        for page in self._pages(RUNS, f"[^/]+/{_DIGEST}"):
            for run_id, entries in groupby(page, lambda entry: entry.key.split("/")[-2]):
                sizes, folder = dict(entries), scope_prefix(run_scope(run_id))
                unused = garbage.unused_run_packs(self._database, self._search, run_id, folder, list(sizes))
                if not self._search.dry:
                    list(self._threads.map(self._objects.remove, unused))
                yield from (sizes[key] for key in unused)

    def _shared_objects(self, scope: str) -> Iterator[int]:
        for page in self._pages(scope, _DIGEST):
            sizes = dict(page)
            unused = garbage.unused_shared_objects(self._database, self._search, list(sizes))
            for start in range(0, len(unused), _REMOVALS_AT_ONCE):
                keys = unused[start : start + _REMOVALS_AT_ONCE]
                if not self._search.dry:
                    keys = self._outage_timer.retry(self._objects.server, partial(self._remove_shared, keys))
                yield from (sizes[key] for key in keys)

    def _remove_shared(self, candidates: list[str]) -> list[str]:
        """Removes the candidates that are still unused, and returns their keys.

        The permit starts before the removal is announced, so it expires before the announcement does, however long this
        process stalls.
        """
        permit, sweep = self._objects.permit(PERMIT_SECONDS), secrets.token_hex(8)
        keys = garbage.announce_removals(self._database, self._search, candidates, sweep, REMOVAL_SECONDS)
        requests = {key: self._threads.submit(self._objects.remove_within, permit, key) for key in keys}
        # A request without a clear answer may still be in flight, so its announcement is left to expire.
        answered = [key for key, request in requests.items() if not isinstance(request.exception(), Unavailable)]
        garbage.end_removals(self._database, answered, sweep)
        for request in requests.values():
            request.result()
        return keys

    def _reference_results(self) -> Iterator[int]:
        after: str | None = ""
        while after is not None:
            sizes, after = garbage.remove_unused_results(self._database, self._search, after)
            yield from sizes
