"""The local modules that a function imports: in its fingerprint, and on the workers."""

import importlib
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from rloom.config.inference import ScoreConfig
from rloom.config.loading import load_config
from rloom.config.reward import RewardConfig
from rloom.errors import UserError
from rloom.rewards.imports import local_modules
from rloom.rewards.lookup import find_function, sources_of
from rloom.runs.fingerprint import differences, fingerprint_of

FILES = {
    "grading.py": """
import json, numpy, rloom.errors, importlib
import beside
from toolbox import scales

def total(completions=()):
    from loose.inner import late
    return beside.VALUE + scales.VALUE + late.VALUE + importlib.import_module("by_name").VALUE

def make():
    return total

if __name__ == "__main__":
    import unused
""",
    "beside.py": "from further import VALUE",
    "further.py": "import beside\nVALUE = 1",
    "toolbox/__init__.py": "",
    "toolbox/scales.py": "from .units.metric import VALUE",
    "toolbox/units/__init__.py": "from .. import shared",
    "toolbox/units/metric.py": "VALUE = 10",
    "toolbox/shared.py": "",
    "toolbox/unused.py": "",
    "loose/inner/late.py": "VALUE = 100",
    "by_name.py": "VALUE = 1000",
    "unused.py": "",
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name, text in FILES.items():
        (file := tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text + "\n")
    return tmp_path / "project"


@pytest.mark.parametrize("form", ["file", "factory", "module", "working directory", "metrics"])
def test_an_edit_counts_if_the_function_imports_that_module(project, monkeypatch, form):
    if form == "module":
        monkeypatch.syspath_prepend(project)
    elif form == "working directory":  # which Ray's workers search, and the `rloom` script does not
        monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
        monkeypatch.chdir(project)
    entry = {"file": f"{project}/grading.py:total", "factory": {"name": f"{project}/grading.py:make"}}
    config = load_config(ScoreConfig, {"reward_funcs": [entry.get(form, "grading:total")]})
    if form == "metrics":
        config = load_config(RewardConfig, {"model_name_or_path": "m", "compute_metrics": entry["file"]})
    for name, text in FILES.items():
        before = fingerprint_of(config)
        (project / name).write_text(text + "\n# edited\n")
        assert differences(before, fingerprint_of(config)).count("\n") == ("unused" not in name), name


def test_a_project_that_has_moved_is_the_same(project, tmp_path):
    moved = shutil.copytree(project, tmp_path / "moved")
    configs = [load_config(ScoreConfig, {"reward_funcs": f"{folder}/grading.py:total"}) for folder in (project, moved)]
    assert fingerprint_of(configs[0]) == fingerprint_of(configs[1])


def test_installed_packages_are_not_followed():
    assert local_modules("trl.rewards:accuracy_reward") == local_modules("yaml:load") == {}


def test_a_callable_counts_with_the_modules_that_it_uses(project, monkeypatch):
    monkeypatch.syspath_prepend(project)
    script = {"__name__": "__main__"}
    exec("import toolbox.scales, unused\nscore = lambda texts: [toolbox.scales.VALUE for _ in texts]", script)
    found = set(local_modules(script["score"]))
    assert found == {"toolbox", *(f"toolbox.{name}" for name in ("scales", "shared", "units", "units.metric"))}
    for name in [*found, "unused"]:
        del sys.modules[name]


def test_a_folder_that_the_file_puts_on_the_path_is_searched(project, caplog):
    (project / "rewards").mkdir()
    (project / "rewards/up.py").write_text(
        "import sys\nfrom pathlib import Path\nROOT = Path(__file__).parents[1]\nsys.path.insert(0, str(ROOT))\n"
        "import by_name\nfound = __import__('un' + 'used')\nf = print"
    )
    assert set(local_modules(f"{project}/rewards/up.py:f")) == {"by_name"}
    find_function(f"{project}/rewards/up.py:f")
    assert "imports unused in a way that rloom cannot follow" in caplog.text
    del sys.modules["unused"]


@pytest.mark.parametrize("node", ["without the files", "with other files"])
def test_a_worker_runs_the_modules_as_the_coordinator_read_them(project, monkeypatch, node):
    entries = [f"{project}/grading.py:total", "grading:total"]
    monkeypatch.syspath_prepend(project)
    sent = pickle.dumps((entries, sources_of(entries)))
    for name in FILES:
        (project / name).write_text("raise SystemExit('read from the disk')")
    if node == "without the files":
        shutil.rmtree(project)
    worker = (
        "import pickle, sys\nfrom rloom.rewards.lookup import load_function\n"
        "entries, sources = pickle.load(sys.stdin.buffer)\nprint([load_function(e, sources)() for e in entries])"
    )
    done = subprocess.run(
        [sys.executable, "-c", worker], input=sent, capture_output=True, cwd=Path(__file__).parents[3]
    )
    assert (done.stdout, done.stderr) == (b"[1111, 1111]\n", b"")


def test_a_neighbour_that_was_edited_runs_as_edited_in_the_same_process(project):
    assert find_function(f"{project}/grading.py:total")() == 1111
    (project / "further.py").write_text("import beside\nVALUE = 2\n")
    assert find_function(f"{project}/grading.py:total")() == 1112
    (project / "further.py").write_text("VALUE = 3\n")
    assert importlib.reload(sys.modules["further"]).VALUE == 3


def test_two_neighbours_of_one_name_are_refused(project, tmp_path):
    other = shutil.copytree(project, tmp_path / "other")
    (other / "further.py").write_text("VALUE = 2")
    with pytest.raises(UserError, match="two modules called `further`"):
        sources_of([f"{folder}/grading.py:total" for folder in (project, other)])
