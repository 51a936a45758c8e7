"""A pytest plugin that puts the tests on PgBouncer and SeaweedFS: `pytest -p testkit.on_own_storage tests/control_plane/test_gc.py`."""

from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest

from evalplane.app.backends import open_database
from evalplane.app.settings import Settings
from evalplane.control_plane.store import schema
from testkit.storage_support import execute, new_prefix, new_role, opened, pgbouncer, point_at, seaweedfs


@pytest.fixture(scope="session", autouse=True)
def own_storage(programs):
    with ExitStack() as stack:
        owner = stack.enter_context(open_database(Settings()))
        service = new_role(owner.url)
        role = urlsplit(service).username
        schema.upgrade(owner, [role])
        # For what the tests themselves do: make databases, and vacuum.
        execute(owner.url, f"ALTER ROLE {role} CREATEDB; GRANT pg_maintain TO {role}")
        (pooled,) = stack.enter_context(pgbouncer(service, pool_size=4))
        bucket = new_prefix(stack.enter_context(seaweedfs()))
        stack.enter_context(opened(pooled, bucket))
        point_at(stack.enter_context(pytest.MonkeyPatch.context()), pooled, bucket)
        yield
