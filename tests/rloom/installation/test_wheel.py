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
from tests import tiny
from tests.clusters import started_cluster
from tests.forking.server import VARIABLE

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


@pytest.mark.ray
def test_a_script_of_trls_is_submitted_from_the_users_folder_and_runs_on_the_wheel(site, own, monkeypatch):
    model = tiny.save(own / "model", tiny.causal(), tiny.word_tokenizer())
    tiny.write_jsonl(own / "prompts.jsonl", tiny.prompt_rows(8))
    script = (ROOT / "examples/grpo.py").read_text(encoding="utf-8")
    # The reward function runs in a worker.
    script = script.replace(
        "    return [", f"    assert __import__('actors').__file__.startswith({str(site)!r})\n    return ["
    )
    (own / "grpo.py").write_text(script + "print(sys.modules['jobs'].__file__)\n", encoding="utf-8")
    monkeypatch.setenv("PYTHONPATH", str(site))
    monkeypatch.delenv(VARIABLE, raising=False)  # a forked worker would have the checkout's modules
    with started_cluster(gpus=0) as cluster:
        job = cluster.submit("python", "grpo.py", model, "prompts.jsonl", str(own / "run"), folder=own)
    assert job.returncode == 0, job.stdout
    assert str(site / "jobs/__init__.py") in job.stdout
    assert len(tiny.read_jsonl(own / "run/metrics.jsonl")) == 4
    assert (own / "run/model/adapter_model.safetensors").exists()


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
