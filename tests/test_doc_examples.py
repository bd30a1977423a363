"""The manual's commands, configs and Python examples run as they are written, but for one short step each.

A block that opens with a file's name is saved under it. Each server that an example names is one on loopback.
"""

import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
import yaml

from jobs.cli import main
from jobs.commands import SCHEMAS
from rloom.config.schema import TrainingConfig
from rloom.installation import is_installed
from rloom.storage import location
from tests import manual, servers, tiny

pytestmark = pytest.mark.ray

# What a config's excerpt leaves to the rest of the file.
MODEL = {"model_name_or_path": "distilbert/distilgpt2"}
PROBLEMS = {"dataset_name": "problems.jsonl"}
SMALL = {"prompts_per_step": 2, "num_generations": 2}
REWARD = {"reward_funcs": "rewards.py:correct"}
RESTS = {
    "rloo": MODEL | PROBLEMS | SMALL | REWARD,
    "grpo": PROBLEMS | SMALL,
    "distill": PROBLEMS | SMALL,
    "evaluate": PROBLEMS | {"policies": {"a": "runs/sft/final", "b": "runs/rloo/final"}},
    "pipeline": {},
}
# A command that ends in one of these words needs these flags too.
FLAGS = {
    "doctor": "--checks nodes",
    "pipeline-treasure-hunt": "--max_prompt_length 256",  # the stand-in takes a token for each byte
}


def examples_of(page):
    """Yield ("file", name, text) or (language, text), with a text for each command, and the prose's pipelines too."""
    for language, name, block in manual.blocks(page):
        if name:
            yield "file", name, block
        elif language == "sh":
            yield from (("sh", line) for line in manual.lines_of(block) if manual.kind_of(line) == "local")
        elif language in ("python", "yaml"):
            yield language, block
    recipes = re.findall(r"`(rloom pipeline --config [\w-]+)`", page.read_text(encoding="utf-8"))
    yield from (("sh", line) for line in recipes)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return manual.save_models(tmp_path_factory.mktemp("stand-ins"))


@pytest.fixture
def server():
    """A judge and a reward server of either protocol."""

    def answer(body):
        return servers.longer_wins(body) if "messages" in body else {"rewards": list(map(len, body["prompts"]))}

    with servers.serving(answer) as server:
        yield server


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(sys, "argv", ["script"])
    for name, value in {"SAFETY_TOKEN": "token", "GRADER_KEY": "key", "REDIS_PASSWORD": "password"}.items():
        monkeypatch.setenv(name, value)
    return tmp_path


@pytest.fixture
def rloom(capsys):
    def run(command, *flags):
        schema = SCHEMAS.get(command)
        trains = command == "pipeline" or (schema and issubclass(schema, TrainingConfig))
        samples = command == "pipeline" or (schema and "max_completion_length" in schema.model_fields)
        more = FLAGS.get((command, *flags)[-1], "").split()
        more += ["--max_steps=1"] * bool(trains) + ["--max_completion_length=8"] * bool(samples)
        return main([command, *flags, *more]), capsys.readouterr()

    return run


def command_of(excerpt, server):
    """Write a config that holds this excerpt, and return the command that runs it."""
    command = (re.match(r"# rloom (\w+)", excerpt) or [None, "rloo"])[1]
    config = RESTS[command] | yaml.safe_load(re.sub(r"https?://[\w.:]+", server.url, excerpt))
    if "columns" in config:
        rows = [{"extra_info": {"question": text}, "answers": {"text": ["1"]}, "label": 0} for text in manual.TEXTS]
        config["dataset_name"] = tiny.write_jsonl(Path("nested.jsonl"), rows)
    if config.get("eval_dataset_size", 0) > len(manual.TEXTS):
        config["eval_dataset_size"] = 2
    Path("excerpt.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    if "vllm" in excerpt:  # tests/jobs/test_vllm.py runs such jobs where vLLM is installed
        tiny.save("four-heads", tiny.causal("gpt_neox"))
        flags = "--model_name_or_path four-heads --max_prompt_length 8 --max_completion_length 8"
        return f"rloom plan {command} --config excerpt.yaml {flags} --gpus_per_node 8 --nodes 2 --gpu H100"
    return f"rloom {command} --config excerpt.yaml"


@pytest.mark.parametrize("page", [page for page in manual.PAGES if any(examples_of(page))], ids=lambda page: page.name)
def test_the_examples_of_a_page_run(cluster, models, hub, server, project, rloom, page):
    manual.lay_out(project, models, page)
    for kind, *parts in examples_of(page):
        line = command_of(parts[0], server) if kind == "yaml" else parts[0].removeprefix("python -m ")
        if kind == "file":
            Path(parts[0]).write_text(parts[1], encoding="utf-8")
        elif kind == "python":
            exec(parts[0], {"__name__": "__main__"})
        elif line.startswith("python "):
            runpy.run_path(line.split()[1], run_name="__main__")
        elif not re.search("s3://| vllm", line):  # these have the tests below
            code, output = rloom(*shlex.split(line)[1:])
            assert code == 0, f"{parts[0]}\n{output.err[-2000:]}"


def test_a_run_in_an_object_store_is_reported(store, project, rloom):
    [line] = [line for line in manual.commands("local") if "s3://" in line]
    for file in (manual.ROOT / "tests/fixtures/checkpoint-v1/unbroken").glob("*.*"):
        (location(store.url) / file.name).write_bytes(file.read_bytes())
    assert rloom(*shlex.split(re.sub(r"s3://\S+", store.url, line))[1:])[0] == 0
    assert Path("now.html").exists()


@pytest.mark.skipif(is_installed("vllm"), reason="tests/jobs/test_vllm.py runs such jobs")
@pytest.mark.parametrize("line", [line for line in manual.commands("local") if " vllm" in line], ids=lambda x: x[:12])
def test_a_command_for_vllm_gets_as_far_as_missing_it(cluster, models, project, rloom, line):
    manual.lay_out(project, models, manual.ROOT / "docs/clusters.md")
    code, output = rloom(*shlex.split(line.replace("/opt/vllm/bin/python", sys.executable))[1:])
    assert code != 0 and re.search("needs (vLLM|the extra `vllm`)", output.out + output.err), output


@pytest.mark.parametrize(("name", "command"), [("sft.md", "sft"), ("data.md", "sft"), ("dpo.md", "dpo")])
def test_the_rows_of_data_are_read(models, project, rloom, name, command):
    data = tiny.write_jsonl(project / "rows.jsonl", manual.json_blocks(name))
    code, output = rloom("check", command, "--model_name_or_path", models["Qwen/Qwen3-1.7B"], "--dataset_name", data)
    assert (code, "1 used" in output.out) == (0, True), output
