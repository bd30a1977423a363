"""Record the release's Python names and settings. It runs only under `make_fixtures.py`."""

import inspect
import itertools
import pkgutil
from contextlib import suppress
from pathlib import Path
from typing import Literal, get_args, get_origin

from rloom.config.aliases import ALIASES
from rloom.config.loading import load_config
from rloom.config.options import options
from rloom.errors import UserError
from rloom.pipeline.folders import stage_folder
from rloom.runs.resuming import identities
from tests import tiny
from tests.released.cases import FIXTURES, SCHEMAS
from tests.released.observing import parameters_of, setting
from tests.released.recording.runs import write

_CALLABLES = {
    **{f"jobs.{job}": ["run"] for job in (*SCHEMAS, "pipeline", "plan", "report")},
    "jobs.cli": ["main"],
    "cluster.placement": ["place"],
    "rloom.config.loading": ["load_config"],
    "rloom.errors": ["Stopped"],
    "rloom.pipeline.makers": ["openings", "toy_reviews"],
    "rloom.planning.advice": ["explain_shortfall"],
    "rloom.planning.estimate": ["Planner", "Planner.estimate"],
    "rloom.planning.supply": ["Cluster", "Node"],
    "rloom.rewards.gsm8k": ["gsm8k_reward"],
    "rloom.runs.reports": ["Callback.on_step", "Callback.on_evaluation", "Report", "Result"],
}

# Tried in turn, to find a value for each key that is not its default.
_VALUES = [True, False, 3, 16, 0.5, "org/other", "org/other {}", "OTHER", ["a:b"], [2.0], [-1.0, 1.0], {"a": "b"}]
_VALUES += [["tensorboard"], "http://localhost:8000/v1"]
# What some keys need beside them.
_CONTEXTS = [
    {},
    {"rollout.workers": 3},
    {"rollout.engine": "vllm", "rollout.workers": 3},
    {"eval_reward_model_name_or_path": "org/judge"},
    {"eval_steps": 2},
    {"eval_steps": 2, "early_stopping_patience": 2},
    {"judge.url": "http://localhost:8000/v2", "judge.model": "judge"},
    {"use_peft": True},
    {"push_to_hub": True, "hub_model_id": "org/new"},
    {"hub_model_id": "org/new"},
]
_ALIAS_VALUES = {
    "sft_model_path": ["org/other"],
    "reward_model_path": ["org/other"],
    "eval_dataset_name": ["org/data"],
    "dataset_train_split": ["one"],
    "dataset_test_split": ["other"],
    "eval_strategy": ["no", "steps", "epoch"],
    "total_episodes": [100],
    "vllm_tensor_parallel_size": [3],
    "lora_task_type": ["SEQ_CLS"],
    "rollout.engine": ["native"],
    "rollout.workers": [0],
    **{key: [0.5] for key in ("vllm_gpu_memory_utilization", "kl_coef", "cliprange")},
    **{key: [True] for key in ("activation_checkpointing", "use_vllm", "vllm_enable_sleep_mode", "packing")},
    **{key: [True] for key in ("padding_free", "assistant_only_loss", "completion_only_loss")},
}


def api():
    names = [f"{module}:{name}" for module, own in _CALLABLES.items() for name in own]
    write("api.json", {name: parameters_of(inspect.signature(pkgutil.resolve_name(name))) for name in names})


def configs():
    for command, (schema, least) in SCHEMAS.items():
        (folder := FIXTURES / "configs" / command).mkdir(parents=True, exist_ok=True)
        config = load_config(schema, least)
        write(folder / "defaults.json", {key: setting(config, key) for key in options(schema)})
        tiny.write_jsonl(folder / "keys.jsonl", [row for key in options(schema) for row in _key_rows(command, key)])
        aliases = [row for key in ALIASES[schema].keys for row in _alias_rows(command, key)]
        tiny.write_jsonl(folder / "aliases.jsonl", aliases)


def _key_rows(command, key):
    """A row for each of the key's choices, or else for one value that is not its default."""
    schema, least = SCHEMAS[command]
    option, usual = options(schema)[key], setting(load_config(schema, least), key)
    choices = [choice for kind in option.types if get_origin(kind) is Literal for choice in get_args(kind)]
    suitable = [value for value in _VALUES if isinstance(value, bool) == option.accepts(bool) and value != usual]
    for values in [*([choice] for choice in choices), *([] if len(choices) > 1 else [suitable])]:
        given, config = _first_that_loads(command, key, values)
        row = {"key": key, "given": given, "value": setting(config, key)}
        row["stage"] = stage_folder(Path(), "stage", config).name
        yield row | ({"training": identities(config, {})} if "max_steps" in options(schema) else {})


def _alias_rows(command, key):
    schema, least = SCHEMAS[command]
    usual = load_config(schema, least)
    for value in _ALIAS_VALUES.get(key, [12]):
        given, config = _first_that_loads(command, key, [value])
        changed = [name for name in options(schema) if setting(config, name) != setting(usual, name)]
        yield {"given": given, "changes": {name: setting(config, name) for name in changed}}


def _first_that_loads(command, key, values):
    schema, least = SCHEMAS[command]
    for context, value in itertools.product(_CONTEXTS, values):
        with suppress(UserError):
            return context | {key: value}, load_config(schema, least, context | {key: value})
    raise AssertionError(f"None of {values} suits `{key}` of `{command}`.")
