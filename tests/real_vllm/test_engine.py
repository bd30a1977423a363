"""`VllmSampler` against the real engine, on the CPU and without Ray."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from rloom.algorithms.rl.setup import vllm_setup
from rloom.engine.zero import full_copy, overwrite
from rloom.errors import UserError
from rloom.records import Prompt
from tests import oracles, reasoners, tiny
from tests.real_vllm import environment
from tests.real_vllm.models import PROMPTS, checkpoint

pytestmark = [pytest.mark.ray, environment.needs_vllm]

VLLM = {"rollout.engine": "vllm", "temperature": 0.7}
VLLM |= {"max_completion_length": 4, "beta": 0}
LORA = {"use_peft": True, "lora_r": 4, "lora_target_modules": "all-linear"}
ROWS = [Prompt(row, text, np.array(tiny.word_tokenizer().encode(text), np.int32)) for row, text in enumerate(PROMPTS)]
ROWS = [ROWS[0], ROWS[-1]]
# Stop strings, of which each needs the end of one word and the start of the next.
ACROSS_WORDS = [f"{last} {first}" for last in "dtsmg" for first in "wlbsa"]


@pytest.fixture(scope="module")
def in_vllm(tmp_path_factory):
    with environment.worker(tmp_path_factory.mktemp("plugin"), "cpu_platform") as call:
        yield call


@pytest.fixture
def trained(policy_of, setup_of, files, tmp_path):
    """What vLLM is told of a policy, its model after all trained weights have moved, and what it then sends."""

    def build(architecture="llama", **changes):
        settings = VLLM | changes | {"model_name_or_path": checkpoint(tmp_path / "model", architecture)}
        settings |= {"tokenizer_name_or_path": files.policy, "rollout.engine_kwargs": environment.engine_kwargs()}
        policy, longest = policy_of(**settings), len(ROWS[-1].token_ids) + VLLM["max_completion_length"]
        for parameter in (own for own in policy._weights.parameters() if own.requires_grad):
            overwrite(parameter, (whole := full_copy(parameter, True)) + 0.03 * torch.randn_like(whole))
        policy.export(tmp_path / "trained")
        model = AutoModelForCausalLM.from_pretrained(tmp_path / "trained", dtype=torch.float32)
        setup = vllm_setup(replace(setup_of(**settings), longest_sequence=longest), cuda=False, sleeps=False)
        return setup, model, policy.weight_sender.manifest, [own.clone() for own in policy.weight_sender.tensors()]

    return build


@pytest.mark.parametrize("method", [{}, {"policy.zero_stage": 3}, LORA], ids=["full", "sharded", "lora"])
@pytest.mark.parametrize("architecture", ["llama", "gemma3", "qwen3_5"])
def test_after_an_update_it_samples_and_scores_as_the_policy_does(in_vllm, trained, architecture, method):
    if environment.is_cpu_build() and architecture != "llama":
        pytest.skip("the CPU build has no torchvision")
    setup, model, manifest, tensors = trained(architecture, **method)
    groups, totals = in_vllm("sample", setup, ROWS, manifest, tensors)
    pairs = [(group.prompt, completion) for group in groups for completion in group.completions]
    for (prompt, completion), total in zip(pairs, totals, strict=True):
        expected = oracles.token_logprobs(model, prompt.token_ids, completion.token_ids, 0.7).detach().numpy()
        assert completion.sampler_logprobs == pytest.approx(expected, abs=1e-3)
        assert total == pytest.approx(expected.sum(), abs=1e-3)


def test_a_completion_starts_with_the_templates_think_and_has_its_special_tokens(in_vllm, trained, tmp_path):
    tokenizer, question = reasoners.tokenizer("deepseek_r1_distill"), [{"role": "user", "content": "Why?"}]
    ids = tokenizer.encode(tokenizer.apply_chat_template(question, add_generation_prompt=True, tokenize=False))
    folder = checkpoint(tmp_path / "reasoner", vocab_size=len(tokenizer))
    tokenizer.save_pretrained(folder)
    setup, *_ = trained()
    setup = replace(setup, arguments=setup.arguments | {"model": folder}, tokenizer_places=[(folder, None)])
    [group], _ = in_vllm("sample", setup, [Prompt(0, question, np.array(ids, np.int32))])
    for completion in group.completions:
        assert completion.text == "<think>\n" + tokenizer.decode(completion.token_ids, skip_special_tokens=True)
        assert completion.with_special_tokens == "<think>\n" + tokenizer.decode(completion.token_ids)


@pytest.mark.parametrize("scheduling", [{}, {"async_scheduling": True, "stream_interval": 3}], ids=["plain", "late"])
def test_a_stop_string_cuts_the_same_draws_and_frees_their_requests(in_vllm, trained, scheduling):
    setup, _, manifest, tensors = trained(stop_strings=ACROSS_WORDS)
    setup = replace(setup, arguments=setup.arguments | scheduling, sampling=setup.sampling | {"max_tokens": 10})
    (cuts, held), (wholes, _) = in_vllm("sample_with_and_without_stop_strings", setup, [ROWS[0]] * 2, manifest, tensors)
    for cut, whole in zip(cuts, wholes, strict=True):
        length = oracles.length_at_stop_string(tiny.word_tokenizer(), whole.token_ids, ACROSS_WORDS)
        assert cut.token_ids.tolist() == whole.token_ids[:length].tolist()
        assert cut.sampler_logprobs == pytest.approx(whole.sampler_logprobs[:length], abs=1e-3)
        assert cut.ended is (whole.ended or length is not None)
    assert sum(len(cut.token_ids) < len(whole.token_ids) for cut, whole in zip(cuts, wholes, strict=True)) >= 2
    assert held[-1] == 0


@pytest.mark.parametrize(("architecture", "max_tokens"), [("llama", 1), ("qwen3_5", 4)])
def test_carried_completions_draw_what_whole_ones_draw(in_vllm, trained, architecture, max_tokens):
    if environment.is_cpu_build():
        pytest.skip("the CPU build's older vLLM does not draw by a token's position")
    setup, *_ = trained(architecture, stop_strings=ACROSS_WORDS)
    setup = replace(setup, sampling=setup.sampling | {"max_tokens": 6})
    prompts = [replace(ROWS[0], row=row) for row in range(2)]
    wholes, parted = (
        [completion for group in groups for completion in group.completions]
        for groups in in_vllm("sample_whole_and_in_steps", setup, prompts, max_tokens)
    )
    for whole, carried in zip(wholes, parted, strict=True):
        assert (carried.token_ids.tolist(), carried.ended) == (whole.token_ids.tolist(), whole.ended)
        assert carried.sampler_logprobs == pytest.approx(whole.sampler_logprobs, abs=1e-3)
    assert max(len(whole.token_ids) for whole in wholes) > max_tokens
    assert any(whole.ended and whole.token_ids[-1] != tiny.EOS for whole in wholes)


def test_a_parameter_that_gets_no_value_is_an_error(in_vllm, trained):
    setup, _, manifest, tensors = trained()
    with pytest.raises(UserError, match=r"no value for .*lm_head"):
        in_vllm("sample", setup, ROWS[:1], replace(manifest, entries=manifest.entries[:-1]), tensors[:-1])


def test_an_adapter_matrix_that_matches_no_layer_is_an_error(in_vllm, trained):
    setup, _, manifest, tensors = trained(**LORA)
    entries = [replace(entry, name=entry.name.replace("layers.1.", "blocks.1.")) for entry in manifest.entries]
    with pytest.raises(UserError, match=r"leave out the adapter's .*blocks\.1"):
        in_vllm("sample", setup, ROWS[:1], replace(manifest, entries=entries), tensors)


def test_a_request_that_vllm_refuses_is_a_clear_error(in_vllm, trained):
    setup, *_ = trained()
    with pytest.raises(UserError, match=r"refuses a request.*(longer than the maximum|maximum context length)"):
        in_vllm("sample", replace(setup, arguments=setup.arguments | {"max_model_len": 64}), ROWS)
