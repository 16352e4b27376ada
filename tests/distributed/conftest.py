import pytest

from tests.distributed.processes import Processes


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="session")
def two():
    with Processes(2) as processes:
        yield processes


@pytest.fixture(scope="session")
def four():
    with Processes(4) as processes:
        yield processes
