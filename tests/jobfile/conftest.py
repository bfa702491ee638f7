import pytest

from ckptorch.errors import InputError
from ckptorch.jobfile.load import load_job


@pytest.fixture(autouse=True)
def own_configuration(tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    monkeypatch.setenv("XDG_CONFIG_DIRS", str(tmp_path / "site"))


@pytest.fixture
def load(tmp_path):
    def load(content, *overrides):
        path = tmp_path / "fit.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_job(path, overrides)

    return load


@pytest.fixture
def refusal(load, tmp_path):
    """The message that a job file is refused with, without its directory."""

    def refusal(content, *overrides):
        with pytest.raises(InputError) as caught:
            load(content, *overrides)
        return str(caught.value).replace(f"{tmp_path}/", "")

    return refusal
