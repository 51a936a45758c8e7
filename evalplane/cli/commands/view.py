"""`view`: the web view alone, on this machine's store."""

import gc
import logging
import secrets
import socket
import sys
import time
from contextlib import ExitStack, suppress
from typing import Annotated

import typer
from typer import Argument, Option

from evalplane.app.notices import notify
from evalplane.cli.exits import exit_beside_threads, signals
from evalplane.cli.flags import Offline
from evalplane.domain.errors import BadInput, StopRun

app = typer.Typer()

_USUAL_PORT = 8741
_OUTAGE_SECONDS = 2.0


@app.command()
def view(
    names: Annotated[
        list[str] | None, Argument(metavar="[RUN]...", help="Start at this run. A bundle or a folder joins the list.")
    ] = None,
    host: Annotated[str, Option("--host", metavar="H", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[
        int | None, Option("--port", min=0, max=65_535, metavar="P", help="[default: 8741, or a free one]")
    ] = None,
    offline: Offline = False,
) -> None:
    """Browse runs, trials and comparisons in a web browser."""
    from evalplane.app import run_names
    from evalplane.app.local_backend import LocalBackend
    from evalplane.app.local_servers import token_file
    from evalplane.app.open_storage import open_storage
    from evalplane.app.own_token import ensure_own_token
    from evalplane.app.settings import load_settings
    from evalplane.domain.service import token_id_in
    from evalplane.reports.bundles.run_from_files import RunFromFiles
    from evalplane.server import sockets
    from evalplane.server.web import links
    from evalplane.server.web.site import standalone_app
    from evalplane.server.web.viewer import Invitation, Viewer
    from evalplane.telemetry.logs import log_as_json

    settings = load_settings(offline=offline)
    with ExitStack() as stack:
        listener = stack.enter_context(_listen(host, port))
        storage = stack.enter_context(open_storage(settings))
        named = stack.enter_context(run_names.open_runs(names, None)) if names else []
        ensure_own_token(settings.home, storage.database)
        invitation = Invitation(secrets.token_urlsafe(18), token_id_in(token_file(settings.home).read_text()))
        files = [opened for opened in named if isinstance(opened, RunFromFiles)]
        if len({opened.run.id for opened in named}) < len(named):  # Pages identify runs by id alone.
            raise BadInput("two of these have the same run id. View one at a time, or use `evalplane compare`.")
        viewer = Viewer(storage, LocalBackend(settings, storage), invitation, files)
        storage.patience.seconds = _OUTAGE_SECONDS
        signals.defer()
        server = sockets.answer(stack, standalone_app(viewer), listener)
        gc.freeze()
        sys.setswitchinterval(0.001)  # A page must not wait long for the check of a run.
        ids = [opened.run.id for opened in named]
        first = links.compare(*ids) if len(ids) == 2 else links.report(ids[0]) if len(ids) == 1 else ""
        print(sockets.listener_url(listener) + links.invitation(invitation.code, first), flush=True)
        notify("Open that link. It signs a browser in, so keep it to yourself. Ctrl-C stops the view.")
        if not sockets.is_loopback(listener):
            notify("warning: pages and sign-ins travel unencrypted to this address")
        log_as_json()
        logging.getLogger("evalplane-events").setLevel(logging.WARNING)
        while signals.received is None:
            if not server.is_alive():
                raise StopRun("the HTTP server failed")
            time.sleep(0.1)
    exit_beside_threads()


def _listen(host: str, port: int | None) -> socket.socket:
    from evalplane.server import sockets

    if port is None:
        with suppress(StopRun):
            return sockets.listen(host, _USUAL_PORT)
    return sockets.listen(host, port or 0)
