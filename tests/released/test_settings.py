"""The commands, keys, defaults and aliases of release 4b02cc4, and what each key adds to a fingerprint."""

import re

import pytest

from jobs.cli import main
from rloom.config.loading import load_config
from tests.released import cases, internals
from tests.released.observing import read, setting

# None of these is in a fingerprint. Each is now unset, and so fitted to the GPUs. A CPU still gets the released value.
NEW_DEFAULTS = {
    "max_tokens_per_microbatch": None,  # was 4096
    "rollout.max_batch_size": None,  # was 128
    "rollout.cuda_graphs": None,  # was false; now on where a trial at start-up passes
}
# `use_vllm` set `rollout.workers` to one engine's. The count is now fitted, and is in no fingerprint either.
NEW_ALIAS_CHANGES = {("rloo", "use_vllm"): {"rollout.workers": 0}}

OWN_FLAGS = {
    "pipeline": ["config", "output_dir", "vars.NAME"],
    "plan": ["config", "nodes", "gpus_per_node", "gpu_memory", "host_memory"],
    "report": ["output"],
}

each_job = pytest.mark.parametrize("command", cases.SCHEMAS)


def defaults(command):
    released = cases.stored(f"configs/{command}/defaults.json")
    return {key: NEW_DEFAULTS.get(key, value) for key, value in released.items()}


def configs(command, file):
    """Each stored row, with the config that its settings give now."""
    rows = read(cases.FIXTURES / "configs" / command / file)
    return [(row, load_config(*cases.SCHEMAS[command], row["given"])) for row in rows]


def exit_code(*arguments):
    try:
        return main(arguments)
    except SystemExit as end:
        return end.code


@pytest.mark.parametrize("command", [*cases.SCHEMAS, "demo", *OWN_FLAGS])
def test_a_command_still_lists_its_flags(command, capsys):
    assert exit_code("--help") == 0
    assert command in capsys.readouterr().out.split()
    assert exit_code(command, "--help") == 0
    released = OWN_FLAGS.get(command) or ["config", *defaults("rloo" if command == "demo" else command)]
    assert set(released) - set(re.findall(r"--([\w.]+)", capsys.readouterr().out)) == set()


@each_job
def test_the_defaults_are_the_same(command):
    config, expected = load_config(*cases.SCHEMAS[command]), defaults(command)
    assert {key: setting(config, key) for key in expected} == expected


@each_job
def test_every_key_and_choice_is_still_taken(command):
    for row, config in configs(command, "keys.jsonl"):
        actual = setting(config, row["key"])
        assert actual == row["value"] or (row["key"] == "policies" and row["value"][0].items() <= actual[0].items())


@each_job
def test_every_key_gives_the_same_fingerprints(command):
    for row, config in configs(command, "keys.jsonl"):
        assert internals.stage_folder_name(config) == row["stage"], row["given"]
        if "training" in row:
            assert list(internals.training_fingerprints(config)) == row["training"], row["given"]


@each_job
def test_every_alias_means_the_same(command):
    for row, config in configs(command, "aliases.jsonl"):
        *_, alias = row["given"]
        expected = defaults(command) | row["changes"] | NEW_ALIAS_CHANGES.get((command, alias), {})
        assert {key: setting(config, key) for key in expected} == expected, row["given"]


@each_job
def test_every_alias_is_still_a_flag(command):
    rows = read(cases.FIXTURES / "configs" / command / "aliases.jsonl")
    flags = [word for row in rows for key, value in row["given"].items() for word in (f"--{key}", str(value))]
    assert exit_code(command, *flags, "--help") == 0
    assert exit_code(command, "--no_such_key", "1", "--help") == 2
