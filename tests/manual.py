"""The manual's examples, and a project folder with tiny stand-ins for the models and the data that they name.

Each line of a shell block belongs to the test that `kind_of` names, so a new one cannot go untested.
"""

import gzip
import json
import re
import shutil
from pathlib import Path

from tests import agents, tiny
from tests.demonstrations import chat

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "benchmarks/gpu/README.md"]

_KINDS = {
    # tests/test_doc_examples.py
    "local": r"rloom |python (\w+\.py|-m rloom doctor)",
    # tests/benchmarks/test_commands.py
    "benchmark": r"python -m benchmarks\.(?!gpu)",
    # tests/jobs/test_two_nodes.py
    "start": r"ray (get-auth-token|start|status)|ssh ",
    "submit": r"ray job submit |export RAY_API_SERVER_ADDRESS",
    # tests/test_doc_tools.py
    "tool": r"(make|source|export|docker|sbatch|tail|ray|python3?) |.*(kubectl|pip install) ",
}

POLICIES = [
    "distilbert/distilgpt2",
    "EleutherAI/pythia-14m",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "Qwen/Qwen3-1.7B",
    *(f"Qwen/Qwen2.5-{size}{kind}" for size in ("0.5B", "1.5B", "7B", "72B") for kind in ("", "-Instruct")),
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
REVIEWS = [{"chosen": f"{text} and very good", "rejected": f"{text} and very bad"} for text in TEXTS]
DATA = {
    **dict.fromkeys(("problems", "questions", "games", "algebra", "geometry"), PROBLEMS),
    **dict.fromkeys(("prompts", "test"), PROMPTS),
    **dict.fromkeys(("chats", "chats/train"), CHATS),
    **dict.fromkeys(("trl-lib/ultrafeedback-prompt/train", "trl-lib/ultrafeedback-prompt/test"), PROBLEMS),
    **dict.fromkeys(("TRAIN", "DEV"), REVIEWS),
    "pairs": [{"prompt": text, "chosen": " good", "rejected": " bad"} for text in TEXTS],
}
FUNCTIONS = """
def correct(completion_ids, **_):
    return [sum(ids) for ids in completion_ids]

def make_grader(model, api_key, cache):
    assert (api_key, cache) == ("key", "redis://rloom:password@cache.example:6379")
    return correct

brevity = does_not_repeat = correct
"""


def blocks(page):
    """Each fenced block of a page: its language, the file's name that it may open with, and its text."""
    for language, block in re.findall(r"(?s)```(\w*)\n(.*?)```", page.read_text(encoding="utf-8")):
        name = re.match(r"# (\w+\.(?:py|yaml))\n", block)
        yield {"bash": "sh"}.get(language, language), name and name[1], block


def json_blocks(name):
    return [json.loads(text) for language, _, text in blocks(ROOT / "docs" / name) if language == "json"]


def lines_of(block):
    """A shell block's commands, without comments, and as with an active `.venv`."""
    lines = (re.sub(r"^\.venv/bin/|(^|\s+)#.*", "", line) for line in re.sub(r"\\\n *", "", block).splitlines())
    return list(filter(None, lines))


def kind_of(line):
    kinds = [kind for kind, pattern in _KINDS.items() if re.match(pattern, line)]
    assert kinds, f"No test would run `{line}`."
    return kinds[0]


def commands(kind):
    """The commands of this kind on all pages, in order."""
    shell = (block for page in PAGES for language, _, block in blocks(page) if language == "sh")
    found = [line for block in shell for line in lines_of(block) if kind_of(line) == kind]
    assert found
    return found


def save_models(folder):
    """Return the folder of the tiny model that stands in for each name."""
    labels = {0: "NEGATIVE", 1: "POSITIVE"}
    sentiment = tiny.classifier(num_labels=2, id2label=labels, label2id={name: n for n, name in labels.items()})
    policy = agents.save_policy(folder / "policy", [" good", " bad", " very"])
    reward = tiny.save(folder / "reward", tiny.classifier(), tiny.encoder_tokenizer())
    named = {SENTIMENT: tiny.save(folder / "sentiment", sentiment, tiny.encoder_tokenizer())}
    named |= dict.fromkeys([*POLICIES, "runs/sft/final", "runs/rloo/final", "runs/grpo/final"], policy)
    return named | dict.fromkeys([*REWARD_MODELS, "runs/reward/final"], reward)


def lay_out(folder, models, page):
    """Fill a folder with all that a page's examples read and do not make themselves."""
    writes = re.findall(r'(?:--output_dir |Config\(")(runs/\w+)', page.read_text(encoding="utf-8"))
    links = {name: model for name, model in models.items() if name.removesuffix("/final") not in writes}
    for name, target in (links | {"configs": ROOT / "configs"}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).symlink_to(target)
    for name, rows in DATA.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        tiny.write_jsonl(folder / f"{name}.jsonl", rows)
    (folder / "TRAIN.jsonl.gz").write_bytes(gzip.compress((folder / "TRAIN.jsonl").read_bytes()))
    for name in ("runs/a", "runs/b"):
        shutil.copytree(ROOT / "tests/fixtures/checkpoint-v1/unbroken", folder / name)
    for name in ("rewards", "my_rewards", "my_checks"):
        (folder / f"{name}.py").write_text(FUNCTIONS)
