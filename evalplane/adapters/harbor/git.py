"""A dataset at a pinned commit of a git repository."""

import os
import re
import subprocess
import tempfile
from pathlib import Path

from evalplane.grading import BadInput, Cache, StopRun, sha256

_PINNED = re.compile(r"(?P<url>(?:https?|ssh|file)://\S+|git@\S+)@(?P<commit>[0-9a-f]{40})(?:[:#](?P<folder>\S+))?")
_SECONDS = 3600


def check_pinned(text: str) -> str:
    """The message never repeats the URL, which may hold a key."""
    found = _PINNED.fullmatch(text)
    if not found or ".." in (found["folder"] or "").split("/"):
        raise ValueError("should be URL@COMMIT or URL@COMMIT:FOLDER, with all 40 digits of the commit")
    if re.match(r"https?://[^/]*@|ssh://[^/@]*:[^/]*@", found["url"]):
        raise ValueError("cannot hold a user or a password, since it is saved. Use a git credential helper.")
    return text


def checked_out(pinned: str, cache: Cache) -> tuple[Path, str]:
    """Fetches the pinned commit unless it is cached. Returns the dataset's folder and the commit."""
    found = _PINNED.fullmatch(check_pinned(pinned))
    assert found
    url, commit = found["url"], found["commit"]
    target = cache.folder / "git" / f"{sha256(url.encode())[:16]}-{commit}"
    if not target.is_dir():
        if cache.is_offline:
            raise StopRun(f"{url} at {commit[:12]} is not in the cache, and --offline forbids fetching it")
        cache.notify(f"fetching {url} at {commit[:12]}")
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".") as scratch:
            _fetch(url, commit, Path(scratch))
            if not target.is_dir():
                Path(scratch, "tree").rename(target)
    folder = target / (found["folder"] or "").strip("/")
    if not (os.path.isdir(folder) and folder.resolve().is_relative_to(target.resolve())):
        raise BadInput(f"{url} has no folder {found['folder']} at {commit[:12]}")
    if _links_that_leave(target):
        raise BadInput(f"{url} has a folder that is a link to somewhere outside the repository")
    return folder, commit


def _links_that_leave(tree: Path) -> list[Path]:
    links = (Path(parent, name) for parent, folders, _ in os.walk(tree) for name in folders)
    return [link for link in links if link.is_symlink() and not link.resolve().is_relative_to(tree.resolve())]


def _fetch(url: str, commit: str, scratch: Path) -> None:
    (scratch / "tree").mkdir()

    def git(*words: str) -> subprocess.CompletedProcess[str]:
        command = ["git", "--git-dir", str(scratch / "git"), "-c", "core.autocrlf=false", *words]
        environment = {**os.environ, "GIT_TERMINAL_PROMPT": "0"}
        return subprocess.run(
            command, capture_output=True, text=True, errors="replace", env=environment, timeout=_SECONDS, check=False
        )

    try:
        git("init", "--quiet", "--bare")
        done = git("fetch", "--quiet", "--depth", "1", "--", url, commit)
        if done.returncode:  # Some servers give only what a branch or a tag names.
            done = git("fetch", "--quiet", "--", url, "+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*")
        if not done.returncode:
            done = git("--work-tree", str(scratch / "tree"), "checkout", "--quiet", commit, "--", ":/")
    except (OSError, subprocess.TimeoutExpired) as error:
        raise StopRun(f"git cannot fetch {url}: {error}") from None
    if done.returncode:
        raise BadInput(f"git cannot fetch {url} at {commit[:12]}: {done.stderr.strip().partition(chr(10))[0]}")
