import pytest

from tests.distributed.processes import Processes


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


# The ranks take gigabytes, which later tests on real models need.
@pytest.fixture(scope="package")
def two():
    with Processes(2) as processes:
        yield processes


@pytest.fixture(scope="package")
def four():
    with Processes(4) as processes:
        yield processes
