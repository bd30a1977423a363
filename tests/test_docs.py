import re
import shlex
from pathlib import Path

import pytest
import yaml

from jobs.commands import JOB_SCHEMAS, SCHEMAS
from jobs.reference_page import reference_page
from rloom.check.flags import parse_check_flags
from rloom.config.flags import parse_flags
from rloom.config.loading import load_config
from rloom.config.rloo import RlooConfig
from rloom.pipeline.file import load_pipeline
from rloom.pipeline.flags import parse_pipeline_flags
from rloom.pipeline.stages import check_stages
from rloom.planning.flags import cluster_settings, parse_plan_flags, schema_of
from rloom.report.flags import parse_report_flags

ROOT = Path(__file__).parents[1]
FILES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "benchmarks/gpu/README.md"])
PAGES = "\n".join(page.read_text(encoding="utf-8") for page in FILES)


def test_the_reference_page_is_current():
    assert (ROOT / "docs/configuration.md").read_text(encoding="utf-8") == reference_page(), "run `make docs`"


@pytest.mark.parametrize(
    "recipe",
    sorted({*ROOT.glob("configs/*.yaml"), *ROOT.glob("benchmarks/*/*.yaml")} - {ROOT / "configs/runtime-env.yaml"}),
    ids=lambda p: p.name,
)
def test_every_recipe_is_a_valid_config(recipe):
    if recipe.name.startswith("pipeline-"):
        unset = [name for name, value in load_pipeline(SCHEMAS, recipe).variables.items() if value is None]
        check_stages(load_pipeline(SCHEMAS, recipe, {f"vars.{name}": "someone/something" for name in unset}))
    else:
        assert load_config(SCHEMAS.get(recipe.name.partition("-")[0], RlooConfig), recipe).dataset_name


def test_every_command_and_config_in_the_docs_is_valid(monkeypatch, tmp_path):
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    (tmp_path / "job.yaml").write_text(re.search(r"(?s)# job.yaml\n(.*?)```", PAGES)[1], encoding="utf-8")
    for name in ("prompts.jsonl", "test.jsonl"):
        (tmp_path / name).touch()
    monkeypatch.chdir(tmp_path)
    names = "|".join([*JOB_SCHEMAS, "pipeline", "plan", "check", "report"])
    pattern = rf"(?:rloom |jobs\.)({names}) ((?:--|(?<=plan )|(?<=check )|(?<=report ))[^`\n]*)$"
    commands = re.findall(pattern, PAGES.replace("\\\n", ""), re.MULTILINE)
    snippets = re.findall(r"```yaml\n(?:# rloom (\w+)\n)?(.*?)```", PAGES, re.DOTALL)
    assert {name for name, _ in commands} == {*JOB_SCHEMAS, "pipeline", "plan", "check", "report"}
    for name, flags in commands:
        if name == "pipeline":
            assert load_pipeline(SCHEMAS, *parse_pipeline_flags(SCHEMAS, shlex.split(flags))).stages
        elif name == "plan":
            job, cluster, *sources = parse_plan_flags(JOB_SCHEMAS, shlex.split(flags))
            assert cluster_settings(cluster) and load_config(schema_of(JOB_SCHEMAS, job), *sources)
        elif name == "check":
            job, *sources = parse_check_flags(JOB_SCHEMAS, shlex.split(flags))
            load_config(JOB_SCHEMAS[job], *sources)
        elif name == "report":
            assert parse_report_flags(shlex.split(flags, comments=True))[0]
        else:
            load_config(SCHEMAS[name], *parse_flags(SCHEMAS[name], shlex.split(flags), name, ""))
    assert snippets
    for name, snippet in snippets:
        if name == "pipeline":
            check_stages(load_pipeline(SCHEMAS, yaml.safe_load(snippet)))
        else:
            load_config(
                SCHEMAS[name or "rloo"],
                {} if name else {"model_name_or_path": "m", "reward_funcs": "a:b"},
                yaml.safe_load(snippet),
            )


@pytest.mark.parametrize("page", FILES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)(?:#([\w-]+))?\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", own.lower()).replace(" ", "-") for own in headings], path


def test_every_source_file_that_the_docs_name_exists():
    names = set(re.findall(r"`((?:\w+/)+\w+\.py)`", PAGES))
    assert len(names) > 20
    assert [name for name in sorted(names) if not any((top / name).exists() for top in (ROOT, ROOT / "rloom"))] == []
