"""`rloom dpo`: TRL's DPOTrainer and plain torch are the oracles, and no layout or kill changes the result."""

import itertools
import json
from contextlib import ExitStack, nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer

from actors.dpo import actors_needed, start_workers
from actors.trainer import TrainerActor
from jobs import dpo
from rloom.algorithms.dpo.algorithm import Dpo
from rloom.config.dpo import DpoConfig
from rloom.config.loading import load_config
from rloom.errors import Stopped
from tests import agents, oracles, preferences, tiny
from tests.in_process import local_groups
from tests.jobs.conftest import Run, swept
from tests.jobs.interruptions import ADAM, After, assert_unharmed, column, signal_worker, stop_after

pytestmark = pytest.mark.ray

PAIRS = [{key: row[key] for key in ("prompt", "chosen", "rejected")} for row in preferences.PAIRS]
SHARDED = {"policy.zero_stage": 3, "reference.zero_stage": 3, "max_tokens_per_microbatch": 9}  # rows are split
LORA = {"use_peft": True, "lora_target_modules": "all-linear", "learning_rate": 0.5}
SGD = {"optim": "sgd", "learning_rate": 0.05, "lr_scheduler_type": "constant", "max_grad_norm": 0}


@pytest.fixture(scope="module")
def run(cluster, files, tmp_path_factory):
    pools, numbers, runs = {}, itertools.count(), tmp_path_factory.mktemp("dpo-runs")
    base = SGD | {"model_name_or_path": files.policy, "max_steps": 3, "batch_size": 3, "shuffle_dataset": False}

    def run(workers=1, rows=PAIRS, held_out=None, callbacks=(), **changes):
        record = Run(changes.get("output_dir", runs / str(next(numbers))))
        algorithm = Dpo(load_config(DpoConfig, base, changes, {"output_dir": record.folder}), rows, held_out)
        actors = actors_needed(algorithm.setup)
        if workers > 1 and not pools:
            sizes = {"policy.workers": workers, "reference.workers": workers}
            pools.update(stack.enter_context(start_workers(Dpo(load_config(DpoConfig, base, sizes), PAIRS).setup)))
        started = nullcontext(swept({role: pools[role] for role in actors})) if workers > 1 else local_groups(actors)
        with started as groups:
            record.summary = dpo.run_on(groups, algorithm, [record, *callbacks]).summary
        return record

    with ExitStack() as stack:
        yield run


@pytest.fixture(scope="module")
def start(files):
    return oracles.saved(Path(files.policy))


def assert_equals_trl(ours, model, rows, folder, reference=None, **changes):
    settings = {"max_steps": len(ours.steps), "per_device_train_batch_size": len(rows), "logging_steps": 1}
    settings |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "save_strategy": "no"}
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.pad_token = tokenizer.pad_token or "<unk>"
    trainer = DPOTrainer(
        model,
        reference and AutoModelForCausalLM.from_pretrained(reference),
        DPOConfig(str(folder), report_to="none", **SGD | settings | changes),
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
    )
    trainer.train()
    logs = [entry for entry in trainer.state.log_history if "loss" in entry]
    for name in set(logs[0]) - {"step", "epoch", "rewards/accuracies"}:
        np.testing.assert_allclose(ours.metric(name), [log[name] for log in logs], rtol=1e-4, atol=1e-5, err_msg=name)
    # In the first step each margin is rounding noise.
    assert ours.metric("rewards/accuracies")[1:] == pytest.approx([log["rewards/accuracies"] for log in logs[1:]])
    trainer.model.save_pretrained(folder / "trl")
    moved, expected = (
        oracles.saved(end) - oracles.saved(Path(model)) for end in (ours.folder / "final", folder / "trl")
    )
    assert oracles.relative_error(moved, expected) < 1e-4


@pytest.mark.parametrize(
    "changes",
    [
        *({"loss_type": [loss]} for loss in ("sigmoid", "sigmoid_norm", "sft")),
        {"loss_type": ["ipo"], "beta": 0.5},
        {"loss_type": ["hinge"], "beta": 0.5},
        {"loss_type": ["robust"], "label_smoothing": 0.2},
        {"loss_type": ["sigmoid", "ipo", "sft"], "loss_weights": [0.8, 0.01, 0.3], "max_grad_norm": 0.5},
        {"max_length": 11},
    ],
    ids=str,
)
def test_each_loss_has_the_metrics_and_the_gradient_of_trl(run, files, tmp_path, changes):
    ours = run(batch_size=len(PAIRS), **changes)
    assert_equals_trl(ours, files.policy, PAIRS, tmp_path, **changes)
    assert ours.summary["rows_truncated"] == ("max_length" in changes)


def test_tool_calls_against_another_reference_give_the_gradient_of_trl(run, tmp_path):
    tokenizer = agents.byte_tokenizer("qwen2_5")
    shape = {"vocab_size": len(tokenizer), "max_position_embeddings": 1024}
    model, reference = (tiny.save(tmp_path / str(n), tiny.causal(seed=n, **shape), tokenizer) for n in (0, 1))
    tools = json.dumps([{"type": "function", "function": {"name": "add", "description": "Add.", "parameters": {}}}])

    def answer(content, *arguments):
        calls = [{"type": "function", "function": {"name": "add", "arguments": {"a": a}}} for a in arguments]
        return [{"role": "assistant", "content": content, "tool_calls": calls}]

    sides = [(answer("", 1), answer("Two.", 3)), (answer("So:", 2), answer("", 4, 5))]
    rows = [
        {"prompt": [{"role": "user", "content": f"Q{n}?"}], "chosen": chosen, "rejected": rejected, "tools": tools}
        for n, (chosen, rejected) in enumerate(sides)
    ]
    changes = {"beta": 0.01, "learning_rate": 0.02}
    ours = run(rows=rows, model_name_or_path=model, **changes, **{"reference.model_name_or_path": reference})
    assert_equals_trl(ours, model, rows, tmp_path, reference, **changes)


@pytest.mark.parametrize(("workers", "layout"), [(1, {}), (2, SHARDED)], ids=["one", "two at stage 3"])
def test_a_scored_list_gives_the_step_of_its_untied_pairs_in_plain_torch(run, files, tmp_path, workers, layout):
    reference = tiny.causal(seed=3)
    rows = [
        {"prompt": "the film was", "responses": [" good", " very bad", " not bad", ""], "scores": [3, 1, 3, 2]},
        {"prompt": "we", "responses": [" liked it", " hated the soup"], "scores": [0, 1]},
    ]
    changes = {"loss_type": ["sigmoid", "sft"], "max_steps": 1, "learning_rate": 1.0}
    ours = run(workers, rows, **changes, **layout, **{"reference.model_name_or_path": tiny.save(tmp_path, reference)})

    model, tokenizer, terms, chosen = AutoModelForCausalLM.from_pretrained(files.policy), tiny.word_tokenizer(), [], []
    for row in rows:
        prompt = tokenizer.encode(row["prompt"])
        ids = [[*tokenizer.encode(row["prompt"] + text)[len(prompt) :], tiny.EOS] for text in row["responses"]]
        own, theirs = ([oracles.token_logprobs(each, prompt, tokens) for tokens in ids] for each in (model, reference))
        h = [(first - second.detach()).sum() for first, second in zip(own, theirs, strict=True)]
        for better, worse in itertools.permutations(range(len(ids)), 2):
            if row["scores"][better] > row["scores"][worse]:
                terms.append(torch.log1p(torch.exp(0.1 * (h[worse] - h[better]))))
                chosen.append(own[better])
    loss = sum(terms) / len(terms) - torch.cat(chosen).mean()
    loss.backward()
    assert (ours.metric("pairs"), ours.metric("loss")) == ([6], pytest.approx([loss.item()], rel=1e-5))
    moved = oracles.weights(model) - oracles.weights(AutoModelForCausalLM.from_pretrained(ours.folder / "final"))
    assert oracles.relative_error(moved, oracles.gradient(model)) < 1e-4


@pytest.mark.parametrize("method", [{}, LORA], ids=["full", "LoRA"])
def test_the_layout_and_the_source_of_the_reference_change_nothing(run, method):
    # The epoch's last step has one row for two ranks.
    settings = ADAM | {"batch_size": 4, "held_out": PAIRS[1:]} | method | {"learning_rate": 2e-3}
    start, expected = oracles.saved(run(**settings | {"learning_rate": 0}).folder / "final"), run(**settings)
    for layout in (
        SHARDED | {"reference.zero_stage": None if method else 3},
        SHARDED | {"precompute_ref_log_probs": True},
    ):
        other = run(2, **settings, **layout)
        assert_unharmed(other.folder, expected.folder, start)
        for name in ("eval_loss", "eval_rewards/margins", "eval_rewards/accuracies", "eval_entropy"):
            assert other.summary[name] == pytest.approx(expected.summary[name], rel=1e-3)


def test_a_mixture_of_experts_adds_its_load_balancing_loss_in_any_layout(run, tmp_path):
    experts = tiny.causal("mixtral", router_aux_loss_coef=0.5)
    model = tiny.save(tmp_path, experts, tiny.word_tokenizer())
    one, two = (run(n, model_name_or_path=model, batch_size=5, max_tokens_per_microbatch=100 // n**4) for n in (1, 2))
    texts = [
        [*tiny.word_tokenizer().encode(row["prompt"] + row[side]), tiny.EOS] for row in PAIRS for side in list(row)[1:]
    ]
    aux_loss = np.mean([experts(torch.tensor([ids]), output_router_logits=True).aux_loss.item() for ids in texts])
    assert one.metric("aux_loss")[0] == pytest.approx(aux_loss, rel=1e-4)
    assert one.metric("loss")[0] == pytest.approx(np.log(2) + 0.5 * aux_loss, rel=1e-4)
    assert_unharmed(two.folder, one.folder, oracles.saved(tmp_path))


def test_a_run_whose_reference_and_policy_are_killed_ends_as_an_unbroken_one(run, start, tmp_path, monkeypatch):
    settings = ADAM | {"max_steps": 5, "save_steps": 2, "shuffle_dataset": True}
    unbroken = run(**settings)
    # As on GPUs of its own, the reference works a step ahead.
    monkeypatch.setattr("actors.dpo.share_devices", lambda *groups: False)
    kills = {1: lambda: signal_worker(tmp_path, "reference"), 3: lambda: signal_worker(tmp_path, "policy", 1)}
    run(2, **settings, **SHARDED, output_dir=tmp_path, callbacks=[After(kills)])
    assert column(tmp_path, "role", "recoveries.jsonl") == ["reference", "policy"]
    assert_unharmed(tmp_path, unbroken.folder, start)


def test_precomputed_log_probs_are_kept_across_a_resume_and_need_no_reference_workers(
    run, start, tmp_path, monkeypatch, caplog
):
    settings = ADAM | {"max_steps": 4, "precompute_ref_log_probs": True, "held_out": PAIRS[:2]}
    with pytest.raises(Stopped):
        run(**settings, output_dir=tmp_path, callbacks=[stop_after(2)])
    assert [worker["role"] for worker in json.loads((tmp_path / "workers.json").read_text())] == ["policy"]
    with monkeypatch.context() as patch:
        patch.delattr(TrainerActor, "load_reference")
        run(**settings, output_dir=tmp_path)
    assert_unharmed(tmp_path, run(**settings | {"precompute_ref_log_probs": False}).folder, start)

    [file] = tmp_path.glob("progress/ref_logps-*")
    file.write_bytes(file.read_bytes()[:-40])
    longer = run(**settings | {"max_steps": 5}, output_dir=tmp_path)
    assert "computed again" in caplog.text and longer.metric("rewards/margins")[0] > 0


@pytest.mark.parametrize(("loss_type", "collapses"), [("sigmoid", True), (["sigmoid", "sft"], False)])
def test_it_learns_held_out_pairs_and_warns_if_the_chosen_collapse(run, caplog, loss_type, collapses):
    settings = {"optim": "adamw_torch_fused", "learning_rate": 1e-2, "max_steps": 30, "batch_size": 16, "beta": 0.01}
    sets = {"one": preferences.liking_good(30, 1), "two": preferences.liking_good(30, 2)}
    ours = run(rows=preferences.liking_good(320), held_out=sets, loss_type=loss_type, **settings)
    summary, page = ours.summary, (ours.folder / "report.html").read_text(encoding="utf-8")
    assert 0.5 < summary["eval_rewards/accuracies_low"] < summary["eval_rewards/accuracies"]
    each = [summary[f"eval_{name}_rewards/margins"] for name in sets]
    assert summary["eval_rewards/margins"] == pytest.approx(np.mean(each)) and min(each) > 0
    assert caplog.text.count("has collapsed") == ("has collapsed" in page) == collapses
    assert "Its implicit reward orders" in page and "Margins" in page
    assert "rloom dpo" in (ours.folder / "final/README.md").read_text(encoding="utf-8")
