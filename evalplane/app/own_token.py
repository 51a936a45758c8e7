"""Makes the admin token of the user who starts a server."""

import contextlib
import getpass
import re
from pathlib import Path

from evalplane.app.local_servers import token_file
from evalplane.app.stack.folders import locked, make_folder, write_private
from evalplane.control_plane.store import tokens
from evalplane.control_plane.store.database import Database


def ensure_own_token(home: Path, database: Database) -> None:
    """Creates the token if it is missing, was revoked, or belongs to another database."""
    path = token_file(make_folder(home, 0o711))
    with locked(home / "token.lock"):
        if not (path.exists() and tokens.find(database, path.read_text(errors="replace").strip())):
            write_private(path, tokens.create(database, "admin", _user_name()).secret + "\n")


def _user_name() -> str:
    with contextlib.suppress(KeyError, OSError):  # A container's user may have no name.
        return re.sub(r"\W", "_", getpass.getuser(), flags=re.ASCII)[:100] or "admin"
    return "admin"
