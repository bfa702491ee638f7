import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from ckptorch.errors import CkptorchError
from ckptorch_criu.install import install_criu, installed_criu


@pytest.fixture
def data_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "my data"))
    return tmp_path / "my data" / "ckptorch"


@pytest.fixture
def use_apt_source(tmp_path, monkeypatch):
    def use(line):
        (tmp_path / "sources.list").write_text(f"{line}\n")
        (tmp_path / "apt.conf").write_text(
            f'Dir::Etc::SourceList "{tmp_path}/sources.list"; Dir::Etc::SourceParts "/dev/null";'
        )
        monkeypatch.setenv("APT_CONFIG", str(tmp_path / "apt.conf"))

    return use


@pytest.mark.slow
def test_two_installs_at_once_leave_one_working_criu(data_dir):
    assert installed_criu() is None
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(install_criu, [print, print])
    assert first == second == installed_criu()
    assert [path.name for path in data_dir.iterdir()] == ["criu"]
    version = subprocess.check_output([first, "--version"], env={}, text=True)
    assert tuple(map(int, re.search(r"(\d+)\.(\d+)", version).groups())) >= (4, 2)

    steps = []
    assert install_criu(steps.append) == first
    assert steps == []


def test_without_apt_it_says_what_to_ask_for(data_dir, monkeypatch):
    monkeypatch.setenv("PATH", "/nonexistent")
    with pytest.raises(CkptorchError, match=r"not have Debian's apt\.\nAsk your site .* CRIU 4\.2"):
        install_criu(print)
    assert not data_dir.exists()


def test_another_distributions_mirror_is_not_used(data_dir, use_apt_source, tmp_path):
    use_apt_source(f"deb file:{tmp_path}/ubuntu noble main")
    with pytest.raises(CkptorchError, match="no Debian mirror"):
        install_criu(print)


def test_an_unsigned_mirror_is_refused(data_dir, use_apt_source, tmp_path):
    suite = tmp_path / "debian" / "dists" / "sid"
    suite.mkdir(parents=True)
    (suite / "Release").write_text("Codename: sid\nComponents: main\n")
    use_apt_source(f"deb [trusted=yes] file:{tmp_path}/debian sid main")
    with pytest.raises(CkptorchError, match="not signed"):
        install_criu(print)
    assert list(data_dir.iterdir()) == []


def test_an_unusable_data_directory_is_named(data_dir):
    data_dir.parent.touch()
    with pytest.raises(CkptorchError, match=r"Cannot install CRIU in .*my data.*Not a directory"):
        install_criu(print)
