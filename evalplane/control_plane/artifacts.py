"""Artifacts by digest, packed many to an S3 object so that a batch costs one upload."""

import secrets
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from evalplane.control_plane.bucket import Objects
from evalplane.domain.base import sha256
from evalplane.domain.errors import DamagedArtifact

SHARED, RUNS, FILES, DATABASES = "tasks", "runs", "files", "databases"

_LAYOUT = "v1"
_PACK_BYTES = 4 << 20
_CACHE_BYTES = 48 << 20


class Ref(NamedTuple):
    """The location of an artifact in a pack. Database rows store its string form."""

    pack: str
    offset: int
    length: int
    digest: str

    def __str__(self) -> str:
        return f"{self.pack} {self.offset} {self.length} {self.digest}"

    @classmethod
    def parse(cls, text: str) -> "Ref":
        pack, offset, length, digest = text.split()
        return cls(pack, int(offset), int(length), digest)


def run_scope(run_id: str) -> str:
    """The folder for a run's packs. Runs never share a pack, so deleting the folder affects no other run."""
    return f"{RUNS}/{run_id}"


def scope_prefix(scope: str) -> str:
    return f"{_LAYOUT}/{scope}/"


def file_key(digest: str) -> str:
    return scope_prefix(FILES) + digest


class Artifacts:
    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._packs: OrderedDict[str, bytes] = OrderedDict()
        self._cached_bytes = 0
        self._lock = threading.Lock()
        self._fetching = threading.Lock()

    def check(self) -> None:
        """Raises StopRun unless the bucket answers."""
        self._objects.read(f"{_LAYOUT}/check")

    def put(self, scope: str, items: Iterable[bytes], hold: Callable[[str], None] = lambda key: None) -> list[Ref]:
        """Equal items are stored once. `hold` is given a shared pack's key before that is written or reused."""
        digests: list[str] = []
        refs: dict[str, Ref] = {}
        pack: dict[str, bytes] = {}
        size = 0
        for item in items:
            digest = sha256(item)
            digests.append(digest)
            if digest not in refs and digest not in pack:
                pack[digest] = item
                size += len(item)
                if size >= _PACK_BYTES:
                    refs |= self._put_pack(scope, pack, hold)
                    pack, size = {}, 0
        if pack:
            refs |= self._put_pack(scope, pack, hold)
        return [refs[digest] for digest in digests]

    def get(self, ref: Ref) -> bytes:
        place = slice(ref.offset, ref.offset + ref.length)
        data = self._pack(ref.pack)[place]
        if sha256(data) == ref.digest:
            return data
        if ref.pack.startswith(scope_prefix(SHARED)):  # A later run may have repaired the cached pack.
            with self._lock:
                self._cached_bytes -= len(self._packs.pop(ref.pack, b""))
            data = self._pack(ref.pack)[place]
            if sha256(data) == ref.digest:
                return data
        raise DamagedArtifact(f"an artifact in {ref.pack} does not match its digest")

    def holds(self, ref: Ref) -> bool:
        """Whether `get` will answer without a request."""
        return ref.pack in self._packs

    def delete(self, scope: str) -> None:
        for page in self._objects.pages(scope_prefix(scope)):
            for entry in page:
                self._objects.remove(entry.key)

    def _put_pack(self, scope: str, items: dict[str, bytes], hold: Callable[[str], None]) -> dict[str, Ref]:
        # A random suffix makes the key of a run's pack unique, so a delayed delete of an equal pack cannot hit it.
        data = b"".join([*items.values(), b"" if scope == SHARED else f"\n{secrets.token_hex(8)}".encode()])
        key = scope_prefix(scope) + sha256(data)
        if scope == SHARED:
            hold(key)
        # Comparing the content, and not only checking that it exists, lets the next run repair a damaged shared pack.
        if scope != SHARED or self._objects.read(key) != data:
            self._objects.write(key, data)
        self._remember(key, data)
        refs, offset = {}, 0
        for digest, item in items.items():
            refs[digest] = Ref(key, offset, len(item), digest)
            offset += len(item)
        return refs

    def _pack(self, key: str) -> bytes:
        data = self._recall(key)
        if data is not None:
            return data
        with self._fetching:  # The trials of one batch mostly want the same pack at the same moment.
            data = self._recall(key) or self._objects.read(key)
            if data is None:
                raise DamagedArtifact(f"{key} is missing from the bucket")
            self._remember(key, data)
            return data

    def _recall(self, key: str) -> bytes | None:
        with self._lock:
            if key in self._packs:
                self._packs.move_to_end(key)
            return self._packs.get(key)

    def _remember(self, key: str, data: bytes) -> None:
        with self._lock:
            self._cached_bytes += len(data) - len(self._packs.get(key, b""))
            self._packs[key] = data
            while self._cached_bytes > _CACHE_BYTES and len(self._packs) > 1:
                self._cached_bytes -= len(self._packs.popitem(last=False)[1])
