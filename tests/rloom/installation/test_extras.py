import shlex
import sys
import tomllib
from pathlib import Path

import pytest

from jobs.commands import SCHEMAS
from rloom.config.loading import load_config
from rloom.config.rloo import RlooConfig
from rloom.errors import UserError
from rloom.installation import EXTRAS, is_installed, missing
from rloom.integrations.requirements import check_requirements
from rloom.pipeline.file import load_pipeline
from rloom.pipeline.stages import check_stages

LEAST = {"model_name_or_path": "m", "dataset_name": "org/data", "reward_funcs": "a:b"}


def test_the_extras_are_those_of_the_package():
    declared = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    extras = {name: [extra.requirement] for name, extra in EXTRAS.items()}
    assert extras == {name: own for name, own in declared["optional-dependencies"].items() if name != "dev"}


@pytest.mark.parametrize(
    ("extra", "changes"),
    [
        ("quantization", {"load_in_4bit": True, "use_peft": True}),
        ("vllm", {"rollout.engine": "vllm"}),
        ("math", {"reward_funcs": "trl.rewards:accuracy_reward"}),
        ("math", {"reward_funcs": [{"name": "trl.rewards:get_cosine_scaled_reward", "kwargs": {"max_len": 9}}]}),
        *((name, {"report_to": name}) for name in ("tensorboard", "wandb", "mlflow", "comet")),
    ],
)
def test_a_missing_extra_gives_a_command_for_this_python_that_does_not_name_rloom(monkeypatch, extra, changes):
    monkeypatch.setitem(sys.modules, EXTRAS[extra].module, None)
    check_requirements(load_config(RlooConfig, LEAST))
    with pytest.raises(UserError, match=f"Stage `rloo`: .* needs the extra `{extra}`") as refusal:
        check_stages(load_pipeline(SCHEMAS, {"stages": {"rloo": LEAST | changes}}))
    command = shlex.split(str(refusal.value).splitlines()[1])
    assert sys.executable in command and command[-1] == EXTRAS[extra].requirement


def test_an_environment_without_pip_gets_uvs_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "pip", None)
    assert "\n  uv pip install --python " in str(missing("s3", "It"))


def test_a_folder_of_logs_does_not_pass_for_the_client(monkeypatch, tmp_path):
    (tmp_path / "some_tracker").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    assert not is_installed("some_tracker")
