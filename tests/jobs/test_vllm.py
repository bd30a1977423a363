"""rloom's jobs against the real vLLM, on GPUs if there are any."""

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from cluster.connection import private_ray
from jobs import evaluate, grpo, rloo, sample
from rloom.runs.reports import Callback
from rloom.runs.writer import ResumableWriter
from tests import agents, oracles, tiny
from tests.jobs.conftest import Run
from tests.real_vllm import environment
from tests.real_vllm.models import PROMPTS, checkpoint

pytestmark = [pytest.mark.ray, environment.needs_vllm]

CUDA = torch.cuda.is_available()
MISMATCH = "sampling/sampling_logp_difference/mean"
ROWS = [{"prompt": prompt} for prompt in PROMPTS]


@pytest.fixture
def vllm(request, tmp_path_factory):
    """The settings that put a job on vLLM, in a cluster that is ready for it."""
    variables = environment.variables(tmp_path_factory.mktemp("plugin"), None if CUDA else "cpu_platform")
    settings = {"rollout.engine": "vllm", "dtype": "float32", "rollout.engine_kwargs": environment.engine_kwargs()}
    settings["rollout.runtime_env"] = {"py_executable": environment.PYTHON, "env_vars": variables}
    if CUDA:
        with private_ray():
            yield settings
    else:
        request.getfixturevalue("cluster")
        yield settings


def count_of_o(completions):
    return [text.count("o") for text in completions]


# vLLM has its own code for Llama in some versions, and runs that of transformers in others.
@pytest.fixture(params=["auto", "transformers"])
def run_with_vllm(request, vllm, base, tmp_path):
    engine = {"rollout.engine_kwargs": {"enforce_eager": True, "model_impl": request.param}}

    def run(architecture="llama", tied=False, **changes):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        model = checkpoint(folder / "model", architecture, tie_word_embeddings=tied)
        settings = {"model_name_or_path": model, "reward_model_name_or_path": None, "prompts_per_step": 6}
        settings |= {"max_steps": 4, "beta": 0, "temperature": 0.7, "learning_rate": 0.002}
        record = Run(folder / "run")
        rloo.run(
            base,
            settings | vllm | engine | changes | {"output_dir": record.folder},
            train_dataset=ROWS,
            reward_funcs=[count_of_o],
            callbacks=[record],
        )
        record.model = changes.get("model_name_or_path", model)
        return record

    return run


def assert_follows(run, temperature=0.7, tolerance=1e-3):
    """It agrees with the trainer in every step, and by the last it is far from the weights that it started with."""
    assert max(run.metric(MISMATCH)) < tolerance
    start, gaps = AutoModelForCausalLM.from_pretrained(run.model, dtype=torch.float32), []
    for group in run.steps[-1].groups:
        for own in group.completions:
            with torch.no_grad():
                logprobs = oracles.token_logprobs(start, group.prompt.token_ids, own.token_ids, temperature)
            gaps += np.abs(own.sampler_logprobs - logprobs.numpy()).tolist()
    assert np.mean(gaps) > 10 * tolerance


def test_it_follows_full_training_and_draws_by_the_runs_settings_alone(run_with_vllm):
    run = run_with_vllm(tied=True, stop_token=["eos", "\u2581cold"], eval_dataset_size=1, eval_steps=2)
    assert_follows(run)
    stops = {tiny.EOS, tiny.word_tokenizer().convert_tokens_to_ids("\u2581cold")}
    completions = [own for step in run.steps for group in step.groups for own in group.completions]
    assert {own.ended for own in completions} == {True, False}
    for own in completions:
        *body, last = own.token_ids.tolist()
        assert not stops & set(body) and own.ended == (last in stops) and (own.ended or len(body) == 7)
    assert all(len(set(map(tuple, group))) > 1 for group in run.completions[0])
    assert run.metric("sampling/importance_ess") == pytest.approx([1] * 4, abs=1e-3)
    assert [{group.version for group in report.groups} for report in run.evaluations] == [{0}, {2}, {4}]


def test_it_follows_an_adapter_and_wakes_with_it(run_with_vllm):
    lora = {"use_peft": True, "lora_r": 4, "lora_target_modules": "all-linear", "learning_rate": 0.005}
    run = run_with_vllm(**lora, **{"rollout.sleep": True}, dtype="bfloat16" if CUDA else "float32")
    assert_follows(run, tolerance=0.03 if CUDA else 1e-3)


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="an engine of two workers needs two GPUs")
def test_an_engine_of_two_workers_follows_a_sharded_policy_and_draws_what_two_engines_draw(run_with_vllm):
    sharded = {"policy.workers": 2, "policy.zero_stage": 3, "rollout.workers": 2}
    run = run_with_vllm(**sharded, **{"rollout.tensor_parallel_size": 2, "rollout.sleep": True})
    assert_follows(run)
    assert run.completions[0] == run_with_vllm(**{"rollout.workers": 2}, max_steps=1).completions[0]


def run_grpo(vllm, base, folder, **changes):
    """Of `grpo` with few and short completions, since the interpreter is slow. Its first row's groups are flat."""

    def reward(prompts, completion_ids):
        return [(text != PROMPTS[0]) * (sum(ids) % 3) for text, ids in zip(prompts, completion_ids, strict=True)]

    record, model = Run(folder / "run"), checkpoint(folder / "model")
    settings = {"model_name_or_path": model, "reward_model_name_or_path": None, "beta": 0, "learning_rate": 0.05}
    settings |= {"prompts_per_step": 2, "num_generations": 3, "max_completion_length": 4, "dynamic_sampling": True}
    settings |= vllm | changes | {"output_dir": record.folder, "shuffle_dataset": False}
    grpo.run(base, settings, train_dataset=ROWS, reward_funcs=[reward], callbacks=[record])
    record.model = model
    return record


def saved_model(run, step):
    """The model in a checkpoint of one worker."""
    model = AutoModelForCausalLM.from_pretrained(run.model, dtype=torch.float32)
    [shard] = map(load_file, (run.folder / f"checkpoints/step-{step}").glob("shard-*"))
    model.load_state_dict(
        {name: shard[f"weight/model.{name}/0"].view_as(own) for name, own in model.named_parameters()}
    )
    return model


def test_grpo_samples_further_rounds_with_the_steps_weights(vllm, base, tmp_path):
    run = run_grpo(vllm, base, tmp_path)
    assert run.metric("dynamic_sampling/kept_groups") == [2, 2] and run.metric("dynamic_sampling/sampled_groups")[0] > 2
    assert_follows(run, temperature=1.0)


@pytest.mark.parametrize("timing", [{"rollout.sleep": True}, {"max_staleness": 2}], ids=str)
def test_each_piece_of_a_carried_completion_is_drawn_by_its_steps_weights(vllm, base, tmp_path, timing):
    settings = {
        "rollout.tokens_per_step": 2,
        "max_steps": 6,
        "save_steps": 1,
        "save_total_limit": 6,
        "policy.workers": 1,
    }
    run, behind = run_grpo(vllm, base, tmp_path, **settings, **timing), timing.get("max_staleness", 0)
    models = {step: saved_model(run, step - 1 - behind) for step in (5, 6)}
    carried = [(group.prompt, own) for group in run.steps[-1].groups if group.age for own in group.completions]
    for prompt, own in carried:
        with torch.no_grad():
            first, second = (oracles.token_logprobs(models[step], prompt.token_ids, own.token_ids) for step in (5, 6))
        assert own.sampler_logprobs == pytest.approx(torch.cat([first[:2], second[2:]]).numpy(), abs=1e-3)
    assert carried and (first - second).abs().max() > 0.01


def test_evaluate_draws_several_samples_of_each_prompt(vllm, tmp_path):
    settings = {"policies": {"base": checkpoint(tmp_path / "base")}, "num_generations": 4, "max_completion_length": 3}
    settings |= vllm | {"output_dir": tmp_path / "run"}
    summary = evaluate.run(settings, dataset=ROWS[:2], reward_funcs=[count_of_o]).summary
    rows = tiny.read_jsonl(tmp_path / "run/results.jsonl")
    for row in rows:
        assert len(set(row["base_outputs"])) == 4 and row["base_scores"] == count_of_o(row["base_outputs"])
    assert summary["systems"]["base"]["reward"] == pytest.approx(np.mean([row["base_scores"] for row in rows]))


def test_it_follows_smollm2_over_several_updates(run_with_vllm):
    from huggingface_hub import try_to_load_from_cache

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    if not CUDA and not environment.is_cpu_build():
        pytest.skip("Triton's interpreter is too slow for a real model")
    if not try_to_load_from_cache(name, "model.safetensors"):
        pytest.skip(f"run `hf download {name}` first")
    run = run_with_vllm(model_name_or_path=name, optim="adamw_torch", learning_rate=2e-5, max_completion_length=16)
    print("Mismatch per token, by step:", run.metric(MISMATCH))
    assert_follows(run)


def test_evaluate_takes_policies_in_turn_and_gives_the_log_probs_of_plain_transformers(vllm, tmp_path):
    base = checkpoint(tmp_path / "base")
    plain, adapted = (AutoModelForCausalLM.from_pretrained(base) for _ in range(2))
    adapted = get_peft_model(adapted, LoraConfig(init_lora_weights=False, target_modules="all-linear")).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    policies = {"base": base, "lora": {"model_name_or_path": str(tmp_path / "adapter"), "temperature": 0.7}}
    settings = {"policies": policies, "temperature": 0, "max_completion_length": 6, "output_dir": tmp_path / "run"}
    dtype, tolerance = ("bfloat16", 0.3) if CUDA else ("float32", 1e-3)
    summary = evaluate.run(settings | vllm | {"dtype": dtype}, dataset=ROWS, reward_funcs=[count_of_o]).summary

    notes, ratios = (
        ResumableWriter(tmp_path / "run/progress/pass-1.jsonl", tmp_path / "run", ["results.jsonl"]).notes(),
        [],
    )
    for text, note in zip(PROMPTS, notes, strict=True):
        prompt, greedy, drawn = tiny.word_tokenizer().encode(text), note["answers"]["base"], note["answers"]["lora"]
        with torch.no_grad():
            logits = plain(torch.tensor([prompt + greedy["token_ids"]])).logits[0, len(prompt) - 1 : -1]
            chosen = logits.gather(1, torch.tensor(greedy["token_ids"])[:, None])
            own = oracles.token_logprobs(adapted, prompt, drawn["token_ids"], 0.7).sum().item()
            baseline = oracles.token_logprobs(plain, prompt, drawn["token_ids"]).sum().item()
        assert (logits - chosen).max() < tolerance
        assert (drawn["logprob"], drawn["baseline_logprob"]) == pytest.approx((own, baseline), abs=tolerance)
        ratios.append(own - baseline)
    assert summary["systems"]["lora"]["kl_per_sequence"] == pytest.approx(np.mean(ratios), abs=tolerance)


@pytest.mark.skipif(CUDA, reason="on a GPU, a draw can change with its batch")
def test_sample_resumes_on_an_engine_of_two_workers_and_draws_the_same_rows(vllm, tmp_path):
    class Stop(Callback):
        def on_step(self, report):
            raise InterruptedError

    def run(folder, callbacks=(), **changes):
        own = settings | vllm | changes | {"output_dir": tmp_path / folder}
        sample.run(own, dataset=ROWS, reward_funcs=[count_of_o], callbacks=callbacks)
        return tiny.read_jsonl(tmp_path / folder / "results.jsonl")

    settings = {"model_name_or_path": checkpoint(tmp_path / "model"), "max_completion_length": 6}
    settings |= {"num_generations": 3, "keep_top": 3}
    with pytest.raises(InterruptedError):
        run("stopped", [Stop()], batch_size=2)
    resumed = run("stopped", **{"policy.workers": 2, "rollout.tensor_parallel_size": 2})
    assert resumed == run("whole", **{"policy.workers": 2})
    assert len(resumed) > 2 * len(ROWS)


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="an engine of two workers needs two GPUs")
@pytest.mark.parametrize("more", [{}, {"rollout.tensor_parallel_size": 2, "rollout.workers": 2}], ids=["one", "two"])
def test_episodes_go_on_after_each_reply_with_the_logprobs_of_the_trainer(vllm, tmp_path, more):
    settings = {"model_name_or_path": agents.save_policy(tmp_path / "policy", ["a a"], width=128)}
    settings |= {"environment_factory": f"{agents.TOOLS}:Parrot", "reward_funcs": [f"{agents.TOOLS}:turns"]}
    settings |= {"max_prompt_length": 200, "max_completion_length": 160, "prompts_per_step": 2, "num_generations": 2}
    settings |= {"max_steps": 2, "max_tool_calling_iterations": 2, "output_dir": tmp_path / "run"}
    record = Run(tmp_path / "run")
    grpo.run(settings | vllm | more, train_dataset=agents.rows(4), callbacks=[record])
    assert max(record.metric(MISMATCH)) < 1e-3 and min(record.metric("episodes/mean_turns")) > 1
