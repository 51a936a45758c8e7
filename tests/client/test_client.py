"""The parts of the client that need no server. tests/server uses it against a real one."""

import json
import subprocess
import sys

from hypothesis import given
from hypothesis import strategies as st

from evalplane.client.client import parse_events


@given(st.lists(st.text(st.characters())), st.integers(1, 50), st.sampled_from(["\n", "\r\n"]), st.integers(0, 2000))
def test_events_are_whole_however_the_stream_is_cut(texts, size, newline, end):
    blocks = [
        f": hello\nid: {n}\nevent: trial\ndata: {json.dumps(text)}\n\n".replace("\n", newline)
        for n, text in enumerate(texts)
    ]
    stream = "".join(blocks).encode()[:end]
    events = list(parse_events(stream[at : at + size] for at in range(0, len(stream), size)))
    whole = sum(len("".join(blocks[: n + 1])) <= end for n in range(len(blocks)))
    assert [(event.id, event.data) for event in events] == [
        (str(n), json.dumps(text)) for n, text in enumerate(texts[:whole])
    ]


def test_the_client_imports_none_of_the_servers_libraries():
    heavy = "ray fastapi psycopg sqlalchemy minio aiohttp typer rich opentelemetry"
    check = f"import sys; from evalplane import Client; print(*set('{heavy}'.split()) & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", check]).strip() == b""
