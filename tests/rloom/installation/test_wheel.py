"""The wheel, unpacked as pip would, and used from a folder of the user's."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from rloom.config.files import recipe_names
from rloom.config.loading import load_config
from rloom.config.rloo import RlooConfig
from rloom.errors import UserError
from rloom.installation import PACKAGES
from rloom.integrations.requirements import check_requirements

ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    builder = pytest.importorskip("hatchling.builders.wheel").WheelBuilder
    [wheel] = builder(str(ROOT)).build(directory=str(folder), versions=["standard"])
    zipfile.ZipFile(wheel).extractall(folder / "site")
    return folder / "site"


@pytest.fixture
def own(tmp_path, monkeypatch):
    for name in ("jobs", "actors", "cluster"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "cli.py").write_text("raise SystemExit('theirs')")
    (tmp_path / "configs.py").write_text("raise SystemExit('theirs')")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def rloom(site, *arguments):
    """With the working directory first on the path, as under `ray job submit`."""
    environment = os.environ | {"PYTHONPATH": str(site)}
    return subprocess.run([sys.executable, "-m", "rloom", *arguments], env=environment, capture_output=True, text=True)


def test_it_holds_the_packages_with_all_their_files_and_the_recipes(site):
    def files(folder):
        found = (file for name in PACKAGES for file in (folder / name).rglob("*") if file.is_file())
        return {file.relative_to(folder).as_posix() for file in found if "__pycache__" not in file.parts}

    [metadata] = site.glob("*.dist-info")
    assert {entry.name for entry in site.iterdir()} == {*PACKAGES, metadata.name}
    assert files(site) == files(ROOT) | {f"rloom/recipes/{file.name}" for file in ROOT.glob("configs/*")}
    assert "rloom = rloom.__main__:main" in (metadata / "entry_points.txt").read_text()


def test_it_finds_its_recipes_beside_the_users_plain_folders(site, own):
    job = rloom(site, "plan", "--config", "rloo-1b-lor")
    assert job.returncode == 2
    assert "Did you mean `rloo-1b-lora`?" in job.stderr
    assert f"in {site / 'rloom/recipes'}, are {', '.join(recipe_names())}." in job.stderr


def test_the_command_says_so_when_its_own_cli_is_shadowed(site, own):
    (own / "jobs/__init__.py").touch()
    job = rloom(site, "demo")
    assert job.returncode == 2
    assert job.stderr.startswith(f"Error: Your package {own / 'jobs'} shadows rloom's own package `jobs`")


@pytest.mark.parametrize("file", ["actors/__init__.py", "cluster.py", "rloom.py"])
def test_what_only_the_workers_would_import_is_found_too(own, file):
    config = load_config(RlooConfig, "rloo-1b-lora")
    check_requirements(config)
    (own / file).touch()
    sys.path_importer_cache.pop(str(own), None)
    with pytest.raises(UserError, match=f"{own / file.partition('/')[0]} shadows"):
        check_requirements(config)
