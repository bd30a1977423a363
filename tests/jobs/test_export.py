"""`rloom export`: a checkpoint gives the model that a run which ends there gives."""

import json
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from jobs import export
from jobs.cli import main
from tests import oracles, tiny
from tests.demonstrations import chat
from tests.released import cases

pytestmark = pytest.mark.ray

CHATS = [{"messages": chat(prompt, "good")} for prompt in tiny.PROMPTS]


def assert_same_model(exported, final):
    """But for its card, and the spread of a reward model's scores."""
    names = {file.name for file in final.iterdir() if file.is_file()} - {"README.md"}
    assert {file.name for file in exported.iterdir()} - {"README.md"} == names
    assert torch.equal(oracles.saved(exported), oracles.saved(final))
    for name in (name for name in names if name.endswith(".jinja")):
        assert (exported / name).read_text() == (final / name).read_text()
    for name in (name for name in names if name.endswith(".json") and name != "tokenizer_config.json"):
        ours, theirs = (json.loads((folder / name).read_text()) for folder in (exported, final))
        assert ours | {"scores": None} == theirs | {"scores": None}, name


def test_an_earlier_step_of_two_sharded_ranks_becomes_a_model_with_its_template(tune, capsys):
    settings = {"batch_size": 2, "learning_rate": 0.1, "save_steps": 1, "policy.zero_stage": 3}
    (final, _), (shorter, _) = (tune(2, CHATS, max_steps=steps, **settings) for steps in (2, 1))
    run = final.parent
    shutil.rmtree(final)
    assert main(["export", str(run), "--step", "1"]) == 0
    assert_same_model(run / "exports/step-1", shorter)

    for flags, message in {
        "--step 1": "will not overwrite",
        "--step 7": "only of 1, 2",
        "--merge_lora": "an adapter",
    }.items():
        assert main(["export", str(run), *flags.split()]) == 2 and message in capsys.readouterr().err
    shard = next(run.glob("checkpoints/step-2/shard-*"))
    shard.write_bytes(shard.read_bytes()[:-4] + b"oops")
    assert main(["export", str(run)]) == 1 and "damaged" in capsys.readouterr().err


def test_an_adapter_is_exported_as_it_is_or_merged(tune, tmp_path):
    final, _ = tune(
        1, CHATS, max_steps=2, learning_rate=0.5, use_peft=True, use_dora=True, lora_target_modules="q_proj"
    )
    assert_same_model(final.parent / export.run(final.parent), final)
    export.run(final.parent, output=tmp_path / "merged", merge_lora=True)
    assert not list(tmp_path.glob("merged/adapter*"))
    ids = torch.tensor([[1, 3, 5, 7]])
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")(ids).logits
    adapted = AutoPeftModelForCausalLM.from_pretrained(final)(ids).logits  # transformers would drop DoRA's magnitudes
    torch.testing.assert_close(merged, adapted, atol=1e-4, rtol=0)


def test_a_reward_model_keeps_the_record_of_its_input(train_reward, files):
    run = train_reward(model_name_or_path=files.policy, learning_rate=0.1).folder
    assert_same_model(run / export.run(run), run / "final")


def test_a_stopped_run_of_the_first_release_is_exported(tmp_path, caplog):
    run = cases.copy_stopped("sft", cases.lay_out(tmp_path))
    exported = oracles.saved(run / export.run(run))
    shards = [load_file(file) for file in max(run.glob("checkpoints/step-*")).glob("shard-*")]
    stored = torch.cat([values for shard in shards for name, values in shard.items() if name.startswith("weight/")])
    assert torch.equal(exported.float().sort().values, stored.sort().values)
    assert "The first release began this run" in caplog.text
