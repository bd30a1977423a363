"""The manual's commands and Python examples run as they are written, page by page, but for one short step each.

A tiny model stands in for each model, in a folder that has its name. A block that opens with a file's name is
saved under it.
"""

import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from jobs.cli import main
from jobs.commands import SCHEMAS
from rloom.config.schema import TrainingConfig
from tests import agents, tiny
from tests.demonstrations import chat

pytestmark = pytest.mark.ray

ROOT = Path(__file__).parents[1]
# The commands of performance.md are benchmarks and long runs. tests/benchmarks runs the benchmarks.
PAGES = [ROOT / "README.md", *(page for page in sorted(ROOT.glob("docs/*.md")) if page.stem != "performance")]
# These install, or need other machines. The launch files, `ray job submit`, stores and the doctor have their own tests.
NOT_RUN = re.compile(
    r"make |source |.*pip install|python3? -m |ray |ssh |docker |export |.*kubectl|sbatch |tail |rloom doctor|.*s3://"
    r"|.*--rollout.engine vllm"
)
POLICIES = [
    "distilbert/distilgpt2",
    "EleutherAI/pythia-14m",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "Qwen/Qwen3-1.7B",
    "Qwen/Qwen2.5-0.5B",
    "Qwen/Qwen2.5-0.5B-Instruct",
    "Qwen/Qwen2.5-1.5B-Instruct",
    "Qwen/Qwen2.5-7B",
    "Qwen/Qwen2.5-7B-Instruct",
    "EleutherAI/pythia-1b-deduped",
    "cleanrl/EleutherAI_pythia-1b-deduped__sft__tldr",
]
REWARD_MODELS = [
    "OpenAssistant/reward-model-deberta-v3-large-v2",
    "cleanrl/EleutherAI_pythia-1b-deduped__reward__tldr",
    "Skywork/Skywork-Reward-V2-Qwen3-4B",
    "Skywork/Skywork-Reward-V2-Llama-3.1-8B",
]
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

TEXTS = [f"{prompt} {number}" for number in range(4) for prompt in tiny.PROMPTS]
PROMPTS = [{"prompt": text} for text in TEXTS]
PROBLEMS = [{"prompt": chat(text), "answer": "1", "highest": 9} for text in TEXTS]
CHATS = [{"messages": chat(text, "good")} for text in TEXTS]
DATA = {
    **dict.fromkeys(("problems", "questions", "games", "algebra", "geometry"), PROBLEMS),
    **dict.fromkeys(("prompts", "test"), PROMPTS),
    **dict.fromkeys(("chats", "chats/train"), CHATS),
    **dict.fromkeys(("trl-lib/ultrafeedback-prompt/train", "trl-lib/ultrafeedback-prompt/test"), PROBLEMS),
    "pairs": [{"prompt": text, "chosen": " good", "rejected": " bad"} for text in TEXTS],
}


def examples_of(page):
    """Yield ("file", name, text), ("python", text) and ("command", line), with the pipelines that the prose runs."""
    text = page.read_text(encoding="utf-8")
    for language, block in re.findall(r"(?s)```(\w*)\n(.*?)```", text):
        if name := re.match(r"# (\w+\.(?:py|yaml))\n", block):
            yield "file", name[1], block
        elif language == "python":
            yield "python", block
        elif language in ("sh", "bash"):
            lines = (shlex.join(shlex.split(line, comments=True)) for line in block.replace("\\\n", "").splitlines())
            yield from (("command", line) for line in lines if line and not NOT_RUN.match(line))
    yield from (("command", line) for line in re.findall(r"`(rloom pipeline --config [\w-]+)`", text))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder, labels = tmp_path_factory.mktemp("stand-ins"), {0: "NEGATIVE", 1: "POSITIVE"}
    sentiment = tiny.classifier(num_labels=2, id2label=labels, label2id={name: n for n, name in labels.items()})
    policy = agents.save_policy(folder / "policy", [" good", " bad", " very"])
    reward = tiny.save(folder / "reward", tiny.classifier(), tiny.encoder_tokenizer())
    named = {SENTIMENT: tiny.save(folder / "sentiment", sentiment, tiny.encoder_tokenizer())}
    named |= dict.fromkeys([*POLICIES, "runs/sft/final", "runs/rloo/final", "runs/grpo/final"], policy)
    return named | dict.fromkeys([*REWARD_MODELS, "runs/reward/final"], reward)


def lay_out(folder, models, page):
    writes = re.findall(r'(?:--output_dir |Config\(")(runs/\w+)', page.read_text(encoding="utf-8"))
    links = {name: model for name, model in models.items() if name.removesuffix("/final") not in writes}
    for name, target in (links | {"configs": ROOT / "configs"}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).symlink_to(target)
    for name, rows in DATA.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        tiny.write_jsonl(folder / f"{name}.jsonl", rows)
    for name in ("runs/a", "runs/b"):
        shutil.copytree(ROOT / "tests/fixtures/checkpoint-v1/unbroken", folder / name)
    (folder / "rewards.py").write_text("def correct(completion_ids, **_):\n    return [sum(x) for x in completion_ids]")


def shortened(command, *flags):
    schema = SCHEMAS.get(command)
    trains = command == "pipeline" or (schema and issubclass(schema, TrainingConfig))
    samples = command == "pipeline" or (schema and "max_completion_length" in schema.model_fields)
    if "pipeline-treasure-hunt" in flags:  # the stand-in takes a token for each byte
        flags = (*flags, "--max_prompt_length=256")
    return [command, *flags, *["--max_steps=1"] * bool(trains), *["--max_completion_length=8"] * bool(samples)]


@pytest.mark.parametrize("page", [page for page in PAGES if any(examples_of(page))], ids=lambda page: page.name)
def test_the_examples_of_a_page_run(cluster, models, hub, tmp_path, monkeypatch, capsys, page):
    lay_out(tmp_path, models, page)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(sys, "argv", ["script"])
    for kind, *parts in examples_of(page):
        if kind == "file":
            Path(parts[0]).write_text(parts[1], encoding="utf-8")
        elif kind == "python":
            exec(parts[0], {"__name__": "__main__"})
        elif (words := shlex.split(parts[0]))[0] == "python":
            runpy.run_path(words[1], run_name="__main__")
        else:
            assert words[0] == "rloom", parts[0]
            assert main(shortened(*words[1:])) == 0, f"{parts[0]}\n{capsys.readouterr().err[-2000:]}"
