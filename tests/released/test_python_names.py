"""The Python names that release 4b02cc4 offers."""

import inspect
import pkgutil
import signal

import pytest

from cluster.placement import place
from jobs import plan, report
from rloom import errors
from rloom.config.loading import load_config
from rloom.config.rloo import RlooConfig
from rloom.planning.advice import explain_shortfall
from rloom.planning.estimate import Planner
from rloom.planning.supply import GIB, Cluster, Node
from rloom.rewards.gsm8k import gsm8k_reward
from tests.released import cases
from tests.released.observing import parameters_of

API = cases.stored("api.json")
JOB = {"model_name_or_path": str(cases.MODELS / "policy"), "reward_funcs": "a:b", "max_completion_length": 8}


@pytest.mark.parametrize("name", API)
def test_every_released_call_is_still_valid(name):
    released, present = API[name], parameters_of(inspect.signature(pkgutil.resolve_name(name)))
    assert {key: present.get(key) for key in released} == released
    positional = [key for key, kind in released.items() if "POSITIONAL" in kind]
    assert list(present)[: len(positional)] == positional
    assert all(" = " in kind or kind.startswith("VAR_") for key, kind in present.items() if key not in released)


@pytest.mark.parametrize("command", cases.SCHEMAS)
def test_a_config_class_takes_keywords_and_is_a_source_of_settings(command):
    schema, least = cases.SCHEMAS[command]
    assert load_config(schema, schema(**least, seed=3), {"run_name": "a"}) == schema(**least, seed=3, run_name="a")


def test_the_errors_are_caught_as_they_were():
    assert issubclass(errors.ServiceError, errors.RunError)
    assert not issubclass(errors.UserError, errors.RunError)
    assert not issubclass(errors.RunError, errors.UserError)
    assert issubclass(errors.Stopped, KeyboardInterrupt)
    assert errors.Stopped("Stopped.", signal.SIGTERM).signal == signal.SIGTERM
    with pytest.raises(errors.UserError):
        load_config(RlooConfig, {})


def test_a_planner_gives_the_peak_or_explains_the_shortfall():
    planner = Planner(load_config(RlooConfig, JOB), place, longest=32)
    estimate = planner.estimate(Cluster((Node(gpus=8),) * 2, gpu_memory=80 * GIB))
    assert estimate.fits
    assert 0 < estimate.roles["policy"].memory.peak < 80 * GIB == 80 * 2**30
    cramped = planner.estimate(Cluster((Node(gpus=1),), gpu_memory=GIB // 8))
    assert not cramped.fits
    assert "GiB" in explain_shortfall(planner, cramped)


def test_plan_returns_its_estimate():
    assert plan.run("rloo", {"nodes": 1, "gpus_per_node": 2, "gpu_memory": 80, "host_memory": 512}, JOB).fits


def test_report_reads_a_released_folder_and_returns_where_it_wrote(tmp_path):
    folder = cases.copy_stopped("rloo", tmp_path)
    assert report.run(folder) == str(folder / "report.html")
    assert "eval_reward" in (folder / "report.html").read_text("utf-8")


def test_the_ready_made_reward_checks_final_numbers():
    assert gsm8k_reward(["#### 12", "It is 13", "1"], answer=["#### 12", "12", "none"], prompts=[]) == [1, 0, None]
