"""Lets a user find their own server and its admin token, through files in the state folder that only they can read."""

import contextlib
import getpass
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from evalplane.app.stack.folders import locked, make_folder, write_private
from evalplane.sandbox.host import is_known_alive, process_identity

if TYPE_CHECKING:
    from evalplane.control_plane.store.database import Database

_FORMAT_VERSION = 1


def token_file(home: Path) -> Path:
    return home / "token"


@contextlib.contextmanager
def announced(home: Path, url: str) -> Iterator[None]:
    path = make_folder(home / "servers", 0o700) / f"{urlsplit(url).netloc.replace('.', '-')}.json"
    write_private(path, json.dumps({"format_version": _FORMAT_VERSION, "url": url, "process": process_identity()}))
    try:
        yield
    finally:
        path.unlink(missing_ok=True)


def own_server(home: Path) -> str | None:
    return next(_live_urls(home), None)


def own_token(home: Path, url: str) -> str | None:
    """The admin token, if `url` is a live server of this state folder. Another process on its port must not get it."""
    with contextlib.suppress(OSError, ValueError):
        if _address(url) in map(_address, _live_urls(home)):
            return token_file(home).read_text().strip()
    return None


def _address(url: str) -> tuple[str | None, int | None]:
    parts = urlsplit(url.strip())
    return "127.0.0.1" if parts.hostname == "localhost" else parts.hostname, parts.port


def _live_urls(home: Path) -> Iterator[str]:
    for path in sorted((home / "servers").glob("*.json")):
        with contextlib.suppress(OSError, ValueError, KeyError):
            fields = json.loads(path.read_text())
            if is_known_alive(fields["process"]):
                yield fields["url"]


def ensure_own_token(home: Path, database: "Database") -> None:
    """Creates the token if it is missing, was revoked, or belongs to another database."""
    from evalplane.control_plane.store import tokens  # Slow to import, and a client has no use for it.

    path = token_file(make_folder(home, 0o711))
    with locked(home / "token.lock"):
        if not (path.exists() and tokens.find(database, path.read_text(errors="replace").strip())):
            write_private(path, tokens.create(database, "admin", _user_name()).secret + "\n")


def _user_name() -> str:
    with contextlib.suppress(KeyError, OSError):  # A container's user may have no name.
        return re.sub(r"\W", "_", getpass.getuser(), flags=re.ASCII)[:100] or "admin"
    return "admin"
