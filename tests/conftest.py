"""A warehouse with tiny sizes, whose clock and lake the test controls."""

import pytest
from flaky_lake import FlakyLake
from support import Clock, connect


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def files():
    return FlakyLake()


@pytest.fixture
def db(tmp_path, clock, files):
    with connect(tmp_path, tiny=True, clock=clock, files=files) as db:
        yield db
