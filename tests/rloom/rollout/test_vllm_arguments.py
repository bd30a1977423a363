"""What vLLM is told, as far as that can be checked without it. tests/real_vllm checks it against vLLM."""

import pytest
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoConfig

from jobs.evaluate import Evaluation
from jobs.sample import RejectionSampling
from rloom.algorithms.rl.setup import vllm_setup
from rloom.config.inference import EvaluateConfig, SampleConfig
from rloom.config.loading import load_config
from rloom.errors import UserError
from rloom.rollout.vllm_arguments import cache_bytes, cache_tokens, max_sequences
from tests import tiny
from tests.real_vllm.models import checkpoint

VLLM = {"rollout.engine": "vllm", "max_completion_length": 8}


@pytest.fixture
def sampling(files):
    def build(**changes):
        return load_config(SampleConfig, {"model_name_or_path": files.policy, "reward_funcs": "a:b"}, VLLM, changes)

    return build


def adapter(folder, base, **settings):
    model = get_peft_model(tiny.causal(tie_word_embeddings=False), LoraConfig(**settings))
    model.peft_config["default"].base_model_name_or_path = base
    model.save_pretrained(folder, save_embedding_layers=False)
    return str(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"temperature": 2.5}, "takes 2 at most"),
        ({"policy.zero_stage": 3}, "does not run under ZeRO"),
        ({"policy.workers": 3, "rollout.tensor_parallel_size": 2}, "whole engines"),
        ({"load_in_4bit": True}, "quantised"),
        ({"rollout.engine_kwargs": {"max_model_len": 9}}, "Use the key `max_length`"),
    ],
)
def test_sampling_that_vllm_could_not_do_is_refused_before_any_worker_starts(sampling, changes, message):
    with pytest.raises(UserError, match=message):
        RejectionSampling(sampling(**changes), tiny.prompt_rows(2))


def test_more_stop_tokens_than_vllm_takes_are_refused(sampling, tmp_path):
    model = tiny.save(tmp_path, tiny.causal(vocab_size=200), tiny.word_tokenizer())
    with pytest.raises(UserError, match="129 stop tokens"):
        RejectionSampling(sampling(model_name_or_path=model, stop_token_id=list(range(129))), tiny.prompt_rows(2))


def test_every_job_gives_its_stop_strings_to_vllms_workers(sampling, setup_of):
    [policy] = RejectionSampling(sampling(stop_strings="</answer>"), tiny.prompt_rows(2)).setup.policies
    trained = vllm_setup(setup_of(**VLLM, stop_strings="</answer>"), cuda=False, sleeps=False)
    assert policy.for_vllm(cuda=False).stop_strings == trained.stop_strings == ["</answer>"]


def test_each_evaluated_policy_is_checked_and_set_up_with_its_own_settings(files, tmp_path):
    def setups(**second):
        policies = {"policies": {"a": files.policy, "b": second}, "temperature": 0, "reward_funcs": "a:b"}
        job = Evaluation(load_config(EvaluateConfig, policies, VLLM), tiny.prompt_rows(2))
        return [policy.for_vllm(cuda=False) for policy in job.setup.policies]

    lora = adapter(tmp_path / "lora", files.policy, r=4, rank_pattern={"v_proj": 20})
    plain, adapted = setups(model_name_or_path=lora, temperature=0.5)
    assert (plain.adapter, plain.sampling["temperature"], "enable_lora" in plain.arguments) == (None, 0, False)
    assert (adapted.adapter, adapted.sampling["temperature"]) == ((lora, None), 0.5)
    assert (adapted.arguments["model"], adapted.arguments["max_lora_rank"]) == (files.policy, 32)
    with pytest.raises(UserError, match="its lowest"):
        setups(model_name_or_path=lora, temperature=0.005)
    with pytest.raises(UserError, match=r"LoRA on .*lm_head"):
        setups(model_name_or_path=adapter(tmp_path / "head", files.policy, target_modules=["lm_head"]))


def test_kv_cache_gib_sizes_the_cache_and_otherwise_it_holds_a_batch_at_full_length(setup_of):
    def size(**changes):
        return vllm_setup(setup_of(**VLLM, **changes), cuda=True, sleeps=False).arguments.get("kv_cache_memory_bytes")

    setup = setup_of(**VLLM)
    assert size() == cache_tokens(setup.config, setup.longest_sequence) * 2 * 2 * 2 * 8 * 4  # layers, heads, width
    assert size(**{"rollout.kv_cache_gib": 0.25}) == 2**28
    assert size(**{"rollout.gpu_memory_utilization": 0.5}) is None


def test_a_hybrid_models_cache_holds_each_sequences_recurrent_state(sampling):
    qwen = AutoConfig.for_model("qwen3_5")  # 24 recurrent layers, and 8 of attention with 4 KV heads of 256
    config = sampling(dtype="bfloat16", **{"rollout.max_batch_size": 64})
    state, token = 24 * 32 * 128 * 128 * 4, 8 * 2 * 4 * 256 * 2
    for longest in (16, 32768):
        least = 64 * (state + longest * token)
        assert least < cache_bytes(config, qwen, longest) < 3 * least
    assert max_sequences(config, qwen, cache_bytes(config, qwen, 16)) == 64
    assert 1 < max_sequences(config, qwen, 2**30) <= 2**30 // state


@pytest.mark.parametrize("architecture", ["jamba", "nemotron_h", "falcon_h1", "mamba2", "kimi_linear", "gpt2"])
def test_only_recurrent_states_limit_the_sequences_of_a_small_cache(sampling, architecture):
    most = max_sequences(sampling(), AutoConfig.for_model(architecture), 2**20)
    assert most == (128 if architecture == "gpt2" else 1)


@pytest.mark.slow
@pytest.mark.parametrize("stage", [0, 3])
def test_a_text_model_from_a_checkpoint_with_a_vision_tower_is_sent_under_that_checkpoints_names(
    policy_of, setup_of, files, tmp_path, stage
):
    settings = VLLM | {"model_name_or_path": checkpoint(tmp_path, "qwen3_5"), "tokenizer_name_or_path": files.policy}
    sent = [
        entry.name for entry in policy_of(**settings, **{"policy.zero_stage": stage}).weight_sender.manifest.entries
    ]
    assert sorted(sent) == sorted(name for name in load_file(tmp_path / "model.safetensors") if "visual" not in name)
    assert vllm_setup(setup_of(**settings), cuda=True, sleeps=False).arguments["language_model_only"]
