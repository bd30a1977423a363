"""The manual's commands that install, or that need Docker, Kubernetes, Slurm or other machines.

Bash runs each as it is written. A stand-in for the program records the call, which is then checked against the project.
"""

import importlib.util
import os
import re
import subprocess

import pytest
import yaml
from ray.scripts.scripts import cli as ray_cli

from tests import manual
from tests.cluster.test_launch_files import LAUNCHER, PROJECT, RECORD, ROOT, config_of, read


def make(*words):
    assert subprocess.run(["make", "--dry-run", *words], cwd=ROOT, capture_output=True).returncode == 0


def pip(*words):
    assert words[0] == "install"
    assert set(re.findall(r"--group (\S+)", " ".join(words))) <= PROJECT["dependency-groups"].keys()
    assert set(re.findall(r"\.\[(\w+)\]", words[-1])) <= PROJECT["project"]["optional-dependencies"].keys()


def python(flag, module, *_):
    assert flag == "-m" and importlib.util.find_spec(module)


def ray(command, *words):
    ray_cli.commands[command].make_context(command, list(words))


def kubectl(*words):
    text, command = read("cluster/rayjob.yaml"), " ".join(words)
    assert set(re.findall(r"(?:rayjob |job/)(\S+)", command)) <= {yaml.safe_load(text)["metadata"]["name"]}
    for name, key in re.findall(r"secret generic (\w+) --from-file=(\w+)", command):
        assert f"secretKeyRef: {{name: {name}, key: {key}," in text


def docker(*words):
    assert LAUNCHER["docker"]["image"] in words


def sbatch(*words):
    """tests/cluster/test_launch_files.py runs the script."""
    if command := words[words.index("cluster/slurm.sbatch") + 1 :]:
        assert config_of(command).dataset_name


def tail(*words):
    assert words[-1] == "slurm-JOBID.out"  # Slurm's own name for it
    assert "--output" not in read("cluster/slurm.sbatch").partition("\nset ")[0]


CHECKS = {check.__name__: check for check in (make, pip, python, ray, kubectl, docker, sbatch, tail)}
CHECKS["python3"] = python


@pytest.mark.parametrize("line", manual.commands("tool"), ids=lambda line: line[:40])
def test_a_command_fits_the_project(tmp_path, monkeypatch, line):
    for name in CHECKS:
        (tmp_path / name).write_text(RECORD)
        (tmp_path / name).chmod(0o755)
    (calls := tmp_path / "calls").touch()
    monkeypatch.chdir(ROOT)
    script = line.replace("/opt/vllm/bin", str(tmp_path)).replace(".venv/bin/activate", os.devnull)
    environment = {"PATH": f"{tmp_path}{os.pathsep}{os.defpath}", "STATE": str(tmp_path)}
    subprocess.run(["bash", "-e", "-o", "pipefail", "-c", script], env=environment, check=True, timeout=30)

    recorded = [call.split("\t") for call in calls.read_text().splitlines()]
    assert len(recorded) == (not line.startswith(("source ", "export ")))
    for program, *words in recorded:
        CHECKS[program](*words)
    assert all(map(os.path.exists, re.findall(r"\b(?:cluster/[\w.-]+|constraints[\w-]*\.txt)", line)))
