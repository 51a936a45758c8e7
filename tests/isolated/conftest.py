import os

import pytest

from testkit import isolation

collect_ignore_glob = [] if os.environ.get(isolation.MARK) else ["test_*.py"]


@pytest.fixture(scope="session", autouse=True)
def _no_route_out():
    isolation.check_isolated()
