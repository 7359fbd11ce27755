"""Installations of the package outside the checkout. Each fixture is a venv's `bin` directory."""

import shutil
import subprocess
import sys
import venv

import pytest

from tests.harness import ROOT


def _run_command(*command, cwd=None):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def _copy_working_tree(directory, *paths):
    """Copy the files under `paths` that git does not ignore to `directory`, and return it."""
    list_command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", *paths]
    for name in _run_command(*list_command, cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, directory / name)
    return directory


def _install_in_venv(directory, requirement):
    venv.create(directory, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", directory / "bin/python"]
    _run_command(
        *pip, "install", "--no-compile", "--constraint", ROOT / "constraints.txt", requirement
    )
    return directory / "bin"


@pytest.fixture(scope="session")
def wheel_installation(tmp_path_factory):
    """Installed without extras, from a wheel built from only the Docker build context."""
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    included_paths = [line[1:] for line in lines if line.startswith("!")]
    source = _copy_working_tree(tmp_path_factory.mktemp("context"), *included_paths)
    _run_command(sys.executable, "-m", "pip", "wheel", "--no-deps", ".", cwd=source)
    [wheel] = source.glob("*.whl")
    directory = tmp_path_factory.mktemp("from-wheel")
    yield _install_in_venv(directory, wheel)
    shutil.rmtree(directory)


@pytest.fixture(scope="session")
def git_installation(tmp_path_factory):
    """Installed from a git URL, with the `engine` extra."""
    source = _copy_working_tree(tmp_path_factory.mktemp("repository"))
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "Snapshot"]):
        _run_command(*git, *command, cwd=source)
    directory = tmp_path_factory.mktemp("from-git")
    yield _install_in_venv(directory, f"dragoman[engine] @ git+file://localhost{source}")
    shutil.rmtree(directory)
