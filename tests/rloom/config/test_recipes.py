import pytest

from jobs.commands import SCHEMAS
from rloom.config.files import recipe_names
from rloom.config.loading import load_config
from rloom.config.rloo import RlooConfig
from rloom.errors import UserError
from rloom.pipeline.file import load_pipeline
from rloom.pipeline.stages import check_stages
from rloom.runs.fingerprint import fingerprint_of, kind_of


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_every_recipe_loads_by_name_and_needs_no_file_beside_it():
    def look(key, name):
        assert name.startswith(("rloom.", "trl.")) if kind_of(key) == "function" else name.count("/") == 1

    for name in recipe_names():
        if name.startswith("pipeline-"):
            unset = [key for key, value in load_pipeline(SCHEMAS, name).variables.items() if value is None]
            check_stages(pipeline := load_pipeline(SCHEMAS, name, {f"vars.{key}": "org/data" for key in unset}))
            assert pipeline.output_dir == f"runs/{name}"
        else:
            fingerprint_of(load_config(SCHEMAS.get(name.partition("-")[0], RlooConfig), name), look)


def test_a_stage_may_start_from_a_recipe():
    [stage] = load_pipeline(SCHEMAS, {"stages": {"rloo": {"config": "tldr-1b"}}}).stages
    assert stage.settings["max_completion_length"] == 53


def test_the_users_file_of_that_name_goes_first_but_not_their_folder(tmp_path):
    (tmp_path / "tldr-1b").write_text("model_name_or_path: mine\nreward_funcs: a:b\n")
    (tmp_path / "rloo-1b-lora").mkdir()
    assert load_config(RlooConfig, "tldr-1b").model_name_or_path == "mine"
    assert load_config(RlooConfig, "rloo-1b-lora").use_peft


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("tldr", "Did you mean `tldr-1b`"),
        ("runtime-env", "no file or recipe"),
        ("configs/tldr-1b.yaml", "There is no file .* give only its name: `tldr-1b`"),
        ("mine.yaml", r"There is no file .*mine.yaml. Check the path.$"),
        ("pipeline-small", "is a key of `rloom pipeline`"),
    ],
)
def test_a_wrong_name_gets_the_right_one(name, message):
    with pytest.raises(UserError, match=message):
        load_config(RlooConfig, name)
