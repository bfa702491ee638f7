import pytest

from ckptorch.store import Store


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "job" / "store"


@pytest.fixture
def store(directory, tmp_path):
    return Store(directory, staging=tmp_path / "staging")
