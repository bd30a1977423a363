"""TRL's trainers as rloom offers them. The scripts of `examples/` run under both libraries."""

import asyncio
import copy
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import trl
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    BitsAndBytesConfig,
    EarlyStoppingCallback,
    TrainerCallback,
)

import rloom
from jobs.trainers.inputs import name_at
from rloom import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer
from rloom.config.schema import WeightSettings
from rloom.errors import UserError
from rloom.models.loading import load_causal
from rloom.models.spec import find_model
from rloom.runs.reports import Callback
from tests import families, oracles, preferences, tiny
from tests.demonstrations import chat

EXAMPLES = Path(__file__).parents[2] / "examples"
REPEATED_WITHIN_AN_UPDATE = {"gradient_accumulation_steps": 4, "steps_per_generation": 2, "num_iterations": 2}
TEXTS = [{"text": prompt} for prompt in tiny.PROMPTS[:4]]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("scripts"), tiny.word_tokenizer(chat=True)
    tokenizer.pad_token = "<unk>"
    chats = [{"messages": chat(prompt, "good", "and", "very long")} for prompt in tiny.PROMPTS * 2]
    rows = {"chats": chats, "pairs": preferences.liking_good(14), "prompts": tiny.prompt_rows(16)}
    models = {
        name: tiny.save(folder / name, tiny.causal(seed=n), tokenizer) for n, name in enumerate(["model", "teacher"])
    }
    return models | {name: tiny.write_jsonl(folder / f"{name}.jsonl", own) for name, own in rows.items()}


@pytest.mark.ray
@pytest.mark.parametrize(
    ("script", "arguments"),
    [
        ("sft", "model chats"),
        ("reward", "model pairs"),
        ("dpo", "model pairs"),
        ("grpo", "model prompts"),
        ("rloo", "model prompts"),
        ("distillation", "model teacher prompts"),
    ],
)
def test_a_script_runs_under_both_libraries_with_only_its_import_changed(
    cluster, inputs, tmp_path, monkeypatch, capsys, script, arguments
):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    source, printed = (EXAMPLES / f"{script}.py").read_text(encoding="utf-8"), {}

    async def run(library):  # as in a notebook: an event loop is running, and the code has no file
        monkeypatch.setattr(sys, "argv", [script, *map(inputs.get, arguments.split()), str(tmp_path / library)])
        exec(source.replace("\nfrom rloom import", f"\nfrom {library} import"), {"__name__": "__main__"})

    for library in ("rloom", "trl"):
        asyncio.run(run(library))
        printed[library] = re.findall(r"(?m)^[\d.]+$", capsys.readouterr().out)
    assert list(map(float, printed["rloom"])) == pytest.approx(list(map(float, printed["trl"])), rel=1e-4)
    assert len(printed["trl"]) == (script != "sft")
    ours, theirs = (oracles.saved(tmp_path / library / "model") for library in ("rloom", "trl"))
    assert ours.shape == theirs.shape
    if "prompts" not in arguments:
        start = oracles.saved(next(tmp_path.glob("rloom/inputs/model-*"), Path(inputs["model"])))
        assert oracles.relative_error(ours - start, theirs - start) < 1e-3


class Recorder(TrainerCallback):
    def __init__(self):
        self.events = []

    def on_step_end(self, args, state, control, **_):
        self.events.append(("step_end", state.global_step))
        control.should_save, control.should_evaluate = state.global_step == 1, state.global_step == 2
        control.should_training_stop = state.global_step == 3


for _event in ("init_end", "train_begin", "epoch_begin", "epoch_end", "log", "evaluate", "save", "train_end"):
    setattr(
        Recorder,
        f"on_{_event}",
        lambda self, _, state, *__, e=_event, **___: self.events.append((e, state.global_step)),
    )


@pytest.mark.ray
def test_a_callback_hears_of_the_run_and_can_save_evaluate_and_stop_it(cluster, inputs, tmp_path, hub):
    model, recorder = AutoModelForCausalLM.from_pretrained(inputs["model"]), Recorder()
    settings = {"per_device_train_batch_size": 2, "logging_steps": 2, "save_strategy": "no", "learning_rate": 0.01}
    args = SFTConfig(tmp_path, hub_model_id="tuned", policy={"zero_stage": 2}, **settings)
    lora = LoraConfig(r=2, lora_alpha=4, use_rslora=True, lora_dropout=0.1, target_modules=["q_proj"])
    trainer = SFTTrainer(model, args, train_dataset=TEXTS, eval_dataset=TEXTS, callbacks=[recorder], peft_config=lora)
    output = trainer.train()

    assert recorder.events == [
        *[("init_end", 0), ("train_begin", 0), ("log", 0), ("evaluate", 0), ("epoch_begin", 0)],
        *[("step_end", 1), ("save", 1), ("step_end", 2), ("log", 2), ("epoch_end", 2), ("log", 2), ("evaluate", 2)],
        *[("epoch_begin", 2), ("step_end", 3), ("epoch_end", 3), ("train_end", 3)],
    ]
    logged = tiny.read_jsonl(tmp_path / "metrics.jsonl")
    assert [path.name for path in tmp_path.glob("checkpoints/*")] == ["step-1"]
    assert ["eval_loss" in row for row in logged] == [False, True, False]
    assert trainer.state.log_history[1]["loss"] == pytest.approx((logged[0]["loss"] + logged[1]["loss"]) / 2)
    assert (output.global_step, trainer.state.max_steps, trainer.state.epoch) == (3, 6, 1.5)

    # The model was unchanged, so the adapter names its base. The script's own object has the adapter now.
    adapter = json.loads((tmp_path / "final/adapter_config.json").read_text())
    assert (adapter["base_model_name_or_path"], adapter["r"], adapter["use_rslora"]) == (inputs["model"], 2, True)
    ids = [torch.tensor([[*tiny.word_tokenizer().encode(row["text"]), tiny.EOS]]) for row in TEXTS]
    loss = sum(model(x, labels=x).loss.item() * (x.numel() - 1) for x in ids) / sum(x.numel() - 1 for x in ids)
    assert trainer.evaluate(metric_key_prefix="test")["test_loss"] == pytest.approx(loss, rel=1e-5)
    assert loss < logged[1]["eval_loss"]

    trainer.save_model()
    assert (tmp_path / "adapter_model.safetensors").read_bytes() == (
        tmp_path / "final/adapter_model.safetensors"
    ).read_bytes()
    trainer.push_to_hub(dataset_name="made up")
    assert list(tmp_path.glob("final/.uploaded-tuned"))


@pytest.mark.parametrize("way", ["whole", "peft_config", "PeftModel"])
def test_a_loaded_model_with_a_vision_tower_gets_the_weights_that_its_language_model_learned(
    cluster, files, tmp_path, way
):
    base, ids = families.checkpoint(tmp_path / "base", "qwen3_5"), torch.tensor([[1, 5, 6, 7]])
    given, lora = AutoModelForImageTextToText.from_pretrained(base), LoraConfig(target_modules="all-linear")
    before = given(input_ids=ids).logits
    args = SFTConfig(tmp_path / "run", max_steps=1, learning_rate=0.01, bf16=False, use_cpu=True)
    trainer = SFTTrainer(
        get_peft_model(given, lora) if way == "PeftModel" else given,
        args,
        train_dataset=TEXTS,
        processing_class=tiny.word_tokenizer(),
        peft_config=lora if way == "peft_config" else None,
    )
    trainer.train()
    trained = load_causal(find_model(str(tmp_path / "run/final"), ""), WeightSettings(dtype="float32"), ids.device)
    after = trained(input_ids=ids).logits
    assert (after - before).abs().max() > 0.01
    torch.testing.assert_close(trainer.model(input_ids=ids).logits, after)


def test_a_reward_model_that_the_script_gave_an_adapter_and_a_new_head_trains_from_that_head(cluster, files, tmp_path):
    base = AutoModelForSequenceClassification.from_pretrained(files.policy, num_labels=1)
    given, tokenizer = get_peft_model(base, LoraConfig(task_type="SEQ_CLS")), tiny.word_tokenizer()
    before, row = copy.deepcopy(given), {"chosen": "the film was good", "rejected": "the film was bad"}
    args = rloom.RewardConfig(tmp_path, max_steps=1, learning_rate=0.01, bf16=False, use_cpu=True)
    output = rloom.RewardTrainer(given, args, train_dataset=[row], processing_class=tokenizer).train()
    better, worse = (preferences.score_alone(before, tokenizer, text) for text in row.values())
    assert output.training_loss == pytest.approx((worse - better).exp().log1p().item(), rel=1e-5)
    assert not torch.equal(given.score.weight, before.score.weight)


def test_the_objects_of_a_script_become_settings(inputs, files, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(inputs["model"])
    with torch.no_grad():
        model.lm_head.weight[0] += 1
    counts = {"max_steps": 30, "warmup_steps": 0.1, "eval_strategy": "steps", "logging_steps": 12}
    args = GRPOConfig(tmp_path, 4, steps_per_generation=2, num_iterations=2, reward_weights=[1, 2, 3], **counts)
    rewards, four_bits = ["think_format_reward", files.reward, len], BitsAndBytesConfig(load_in_4bit=True)
    callbacks = [EarlyStoppingCallback(3)]

    def config():
        extras = {"callbacks": callbacks, "quantization_config": four_bits, "peft_config": LoraConfig()}
        return GRPOTrainer(model, rewards, args, [], [], **extras)._config()

    first = config()
    assert (first.prompts_per_step, first.updates_per_step, first.max_steps, first.eval_steps) == (1, 4, 8, 3)
    assert (first.reward_model_name_or_path, first.reward_weights) == (files.reward, [2, 1, 3])
    assert first.reward_funcs == ["trl.rewards:think_format_reward", len]
    assert (first.quantization, first.lora_r, first.early_stopping_patience) == ("4bit-fp4", 8, 3)
    assert torch.equal(
        AutoModelForCausalLM.from_pretrained(first.model_name_or_path).lm_head.weight, model.lm_head.weight
    )
    assert config().model_name_or_path == first.model_name_or_path

    with pytest.raises(UserError, match="base of this PEFT model differs"):
        SFTTrainer(get_peft_model(model, LoraConfig()), SFTConfig(tmp_path))
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(inputs["model"]), LoraConfig(lora_dropout=0.2))
    given = SFTTrainer(adapted, SFTConfig(tmp_path))._config()
    assert Path(given.model_name_or_path, "adapter_config.json").exists() and given.lora_dropout == 0.2


def test_trls_parser_fills_the_configs(tmp_path):
    parser = rloom.TrlParser((rloom.ScriptArguments, SFTConfig, rloom.ModelConfig))
    _, args, _ = parser.parse_args_and_config(["--output_dir", str(tmp_path), "--learning_rate", "0.5", "--bf16=true"])
    config = SFTTrainer("name", args)._config()
    assert (config.learning_rate, config.dtype, config.num_train_epochs, config.batch_size) == (0.5, "bfloat16", 3, 8)


@pytest.mark.parametrize("name", ["GRPO", "RLOO", "Distillation", "SFT", "Reward", "DPO"])
def test_a_default_of_trls_holds_where_the_script_states_it(name, tmp_path):
    [args] = rloom.TrlParser(getattr(rloom, f"{name}Config")).parse_args_and_config(["--output_dir", str(tmp_path)])
    second = {"GRPO": [len], "RLOO": [len], "Distillation": ["teacher"]}.get(name, [])
    config = getattr(rloom, f"{name}Trainer")("name", *second, args=args)._config()
    assert (config.save_steps, config.save_total_limit) == (500, None)
    unstated = getattr(rloom, f"{name}Trainer")("name", *second, args=type(args)(str(tmp_path)))._config()
    assert {key for key, value in config if value != getattr(unstated, key)} <= {
        *("project", "save_steps", "save_total_limit", "load_best_model_at_end"),
        *("importance_cap", "vllm_importance_sampling_mode"),
    }
    if name == "GRPO":
        assert (config.vllm_importance_sampling_mode, config.importance_cap) == ("sequence_mask", 3)
        args = GRPOConfig(tmp_path)
        args.save_steps = 500
        config = GRPOTrainer("name", len, args)._config()
        assert (config.save_steps, config.save_total_limit) == (500, 2)


@pytest.mark.parametrize("change", ["adapter", "frozen", "unfrozen", "merged into 4 bits"])
def test_a_loaded_model_that_workers_would_get_otherwise_is_refused(inputs, tmp_path, change):
    four_bits = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True)} if "4" in change else {}
    model, lora = (
        AutoModelForCausalLM.from_pretrained(inputs["model"], **four_bits),
        LoraConfig(init_lora_weights=False),
    )
    given = SFTTrainer(model, SFTConfig(tmp_path), peft_config=LoraConfig() if four_bits else None)
    assert given._config().model_name_or_path == inputs["model"]
    if change == "adapter":
        model.add_adapter(lora)
    elif change == "frozen":
        model.get_input_embeddings().requires_grad_(False)
    elif change == "unfrozen":
        (model := get_peft_model(model, lora)).get_input_embeddings().requires_grad_(True)
    else:
        model = get_peft_model(model, lora).merge_and_unload()
    with pytest.raises(UserError, match=r"has an adapter in it|`requires_grad` of .*embed|quantised model differs"):
        SFTTrainer(model, SFTConfig(tmp_path))


def test_a_frozen_model_keeps_its_revision(tmp_path, monkeypatch):
    repository = tmp_path / "models--someone--model"
    commits = {"main": "a" * 40, "old": "b" * 40}
    for seed, (branch, commit) in enumerate(commits.items()):
        tiny.save(repository / "snapshots" / commit, tiny.causal(seed=seed), tiny.word_tokenizer())
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / branch).write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    for branch in commits:
        reference = AutoModelForCausalLM.from_pretrained("someone/model", revision=branch)
        trainer = rloom.DPOTrainer("name", reference, rloom.DPOConfig(tmp_path / "run"))
        name = trainer._config().reference.model_name_or_path
        assert (name == "someone/model") == (branch == "main")
        assert torch.equal(AutoModelForCausalLM.from_pretrained(name).lm_head.weight, reference.lm_head.weight)
    assert name_at("someone/model", "main") == "someone/model"
    assert name_at("someone/model", "old") == str(repository / "snapshots" / commits["old"])


class OwnLoss(GRPOTrainer):
    def compute_loss(self, model, inputs, **_):
        return 0

    def helper(self):
        return "which is the script's own, and no reason to refuse"


class OfBothKinds(Callback, TrainerCallback):
    pass


class NeedsTheModel(TrainerCallback):
    def on_evaluate(self, args, state, control, model, **_):
        model.generate()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: OwnLoss("name", len), r"\Arloom would never use `compute_loss`. .*`loss_func`.*\Z"),
        (lambda: SFTTrainer("name", data_collator=len, optimizers=(len, None)), "`data_collator`.*\n.*`optimizers`"),
        (lambda: SFTTrainer("name", callbacks=[NeedsTheModel]), "NeedsTheModel needs `model`"),
        (lambda: SFTTrainer("name", callbacks=[OfBothKinds]), "OfBothKinds must derive from either"),
        (lambda: SFTTrainer("name", callbacks=[object()]), "object must derive from either"),
        (lambda: SFTTrainer("name", peft_config=LoraConfig(bias="all")), "sets `bias`"),
        (lambda: SFTTrainer("name", trl.SFTConfig(use_cpu=True, bf16=False)), "Import `SFTConfig` from rloom"),
        (lambda: SFTTrainer("name", SFTConfig(fp16=True, neftune_noise_alpha=5)), "`fp16`.*\n.*NEFTune"),
        (lambda: SFTTrainer("name").save_model(), "call `train` first"),
        (lambda: GRPOTrainer("name", ["one/model", "another/model"]), "one reward model"),
        (lambda: GRPOTrainer("name", len, GRPOConfig(**REPEATED_WITHIN_AN_UPDATE)), "within one update"),
        (lambda: GRPOConfig(lerning_rate=1, betta=2), "`lerning_rate`.*\n.*`betta`"),
    ],
)
def test_what_cannot_be_honoured_is_refused_before_ray_starts(build, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        build()
    assert not list(tmp_path.iterdir())


def test_importing_rloom_imports_nothing_heavy():
    code = "import rloom, sys; print(sorted({'torch', 'ray', 'trl', 'pydantic', 'jobs'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"
