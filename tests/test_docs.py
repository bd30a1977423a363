import re
import shlex
from pathlib import Path

import pytest
import yaml

from jobs.cli import COMMANDS
from rloom.config.flags import parse_flags
from rloom.config.loading import load_config
from rloom.config.reference import reference_page
from rloom.config.reward import RewardConfig
from rloom.config.rloo import RlooConfig
from rloom.pipeline.checks import check_stages
from rloom.pipeline.file import load_pipeline

ROOT = Path(__file__).parents[1]
PAGES = "\n".join(page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))])


def test_the_reference_page_is_current():
    assert (ROOT / "docs/configuration.md").read_text(encoding="utf-8") == reference_page(), "run `make docs`"


@pytest.mark.parametrize(
    "recipe", sorted([*ROOT.glob("configs/*.yaml"), *ROOT.glob("benchmarks/*/*.yaml")]), ids=lambda p: p.name
)
def test_every_recipe_is_a_valid_config(recipe):
    if recipe.name.startswith("pipeline-"):
        unset = [name for name, value in load_pipeline(recipe).variables.items() if value is None]
        check_stages(load_pipeline(recipe, {f"vars.{name}": "someone/something" for name in unset}))
    else:
        assert load_config(RewardConfig if recipe.name.startswith("reward-") else RlooConfig, recipe).dataset_name


def test_every_command_and_config_in_the_docs_is_valid(monkeypatch):
    monkeypatch.chdir(ROOT)
    commands = re.findall(r"(?:rloom |jobs\.)(rloo|reward) (--[^`\n]*)$", PAGES.replace("\\\n", ""), re.MULTILINE)
    snippets = re.findall(r"```yaml\n(.*?)```", PAGES, re.DOTALL)
    assert commands and snippets
    for name, flags in commands:
        schema, _ = COMMANDS[name]
        load_config(schema, *parse_flags(schema, shlex.split(flags), name, ""))
    for snippet in snippets:
        load_config(RlooConfig, {"model_name_or_path": "m"}, yaml.safe_load(snippet))
