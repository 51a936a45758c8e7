"""The machine's own Chromium, kept to loopback, and `evalplane view` as a real process."""

import shutil
from contextlib import contextmanager

from testkit.support import finish, start

CHROMIUM = next(filter(None, map(shutil.which, ("chromium-headless-shell", "chromium", "chromium-browser"))), None)
FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync", "--no-proxy-server"),
    *("--disable-background-networking", "--disable-component-update"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver, driver.chromium.launch(executable_path=CHROMIUM, args=FLAGS) as browser:
        yield browser


@contextmanager
def viewing(*arguments, **environment):
    """Starts `evalplane view`, and yields the link that it prints."""
    process = start("view", "--port", 0, *arguments, **environment)
    try:
        link = process.stdout.readline().strip()
        assert link.startswith("http://127.0.0.1:"), process.stderr.read()
        yield link
    finally:
        process.terminate()
        done = finish(process)
    assert (done.code, "traceback" in done.err.lower(), link.partition("code=")[2][:20] in done.err) == (
        0,
        False,
        False,
    ), done
