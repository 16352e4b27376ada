"""Every verb gives one process's numbers on a model that is split between ranks."""

import warnings

import pytest

from tests.conftest import numbers
from tests.distributed.models import loaded
from tests.engine.test_devices import CALLS

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::causal.CausalWarning")]


def results(name, path, sizes):
    _, verb = CALLS[name]
    with warnings.catch_warnings(action="ignore"):
        return numbers(verb(loaded(path, **sizes)))
