import functools
import shutil

import pytest

import prefixgate_worker.model  # noqa: F401
from tests.support.checkpoints import make_checkpoint, make_tiny
from tests.support.pretend_cuda import pretend_cuda


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """Returns a family's checkpoint, which tests must not change."""
    return functools.cache(lambda family: make_checkpoint(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def tiny_of(tmp_path_factory):
    """The same for any model type."""
    return functools.cache(lambda family: make_tiny(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def machine():
    """A pretend card, for the test's length."""
    with pretend_cuda() as machine:
        yield machine


@pytest.fixture
def own_folder(folder_of, tmp_path):
    """A Llama checkpoint that the test may change."""
    return shutil.copytree(folder_of("llama"), tmp_path / "model")
