import contextlib
import os
from unittest import mock

import pytest
from hypothesis import settings

from coral.engine.client import Engine, EngineError
from tests.lab import Lab
from tests.preloaded import Preloaded

settings.register_profile("quick", derandomize=True, database=None, deadline=None, max_examples=100)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--no-preload", action="store_true", help="Start a new Python for every coral command.")


def pytest_sessionstart(session):
    try:
        Engine()
    except EngineError as error:
        raise pytest.UsageError(f"The tests run real containers. {error}") from None


@pytest.fixture(scope="session")
def preloaded(request, tmp_path_factory):
    if request.config.getoption("--no-preload"):
        yield None
        return
    folder = tmp_path_factory.mktemp("preloaded")
    with contextlib.closing(Preloaded(Lab(folder, folder).env)) as made:
        yield made


def _lab(factory, preloaded):
    # Workers share one cache folder, so that only one of them builds each image.
    base = factory.getbasetemp()
    shared = base.parent if base.name.startswith("popen-") else base
    return contextlib.closing(Lab(factory.mktemp("lab"), shared / "cache", preloaded))


@pytest.fixture
def lab(tmp_path_factory, preloaded):
    with _lab(tmp_path_factory, preloaded) as made:
        yield made


@pytest.fixture(scope="module")
def module_lab(tmp_path_factory, preloaded):
    with _lab(tmp_path_factory, preloaded) as made:
        yield made


@pytest.fixture
def scrubbed(lab):
    """For a host in the test's own process."""
    with mock.patch.dict(os.environ, lab.env, clear=True):
        yield
