import json

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from rloom.algorithms.rl.native_sampler import NativeSampler
from rloom.config.loading import load_config
from rloom.config.sft import SftConfig
from rloom.errors import UserError
from rloom.integrations.merging import merge
from rloom.models.causal import ForwardMode
from rloom.models.loading import load_causal, load_trainable_classifier
from rloom.models.spec import find_model
from rloom.planning.models import ModelCatalog
from tests import families, oracles, tiny, training
from tests.training import logprobs_of

LORA = {"use_peft": True, "lora_r": 2}
GROUPS = tiny.random_groups([(4, [3, 5]), (2, [1, 4])])


def adapted(model):
    return {name.split(".")[-2] for name, _ in model.named_modules() if name.endswith(".lora_A")}


def in_plain_peft(trainer, base, folder, architecture=AutoModelForCausalLM):
    trainer.export(folder)
    return PeftModel.from_pretrained(architecture.from_pretrained(base), folder, is_trainable=True).eval()


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        *((family, {"q_proj", "v_proj"}) for family in ("mixtral", "qwen3_moe", "gpt_oss", "smollm3", "gemma3")),
        ("qwen3_5_text", {"q_proj", "v_proj", "in_proj_qkv"}),
        ("phi3", {"qkv_proj"}),
    ],
)
def test_the_default_targets_take_plain_pefts_step_in_every_layer(sft_of, ranking_of, tmp_path, family, targets):
    base = families.checkpoint(tmp_path / "base", family)
    trainer, samples = sft_of(base, **LORA)
    trainer.train_step(samples)  # until then B is 0, and A has no gradient
    assert adapted(trainer.module) == targets
    assert all(adapted(layer) for layer in trainer.module.pretrained.get_decoder().layers)
    assert not any("vision" in name for name in trainer.engine.trained)
    oracles.assert_takes_the_plain_step(trainer, samples, in_plain_peft(trainer, base, tmp_path / "adapter"))

    config = ranking_of(model_name_or_path=base, **LORA)[0].config
    assert (
        adapted(load_trainable_classifier(find_model(base, ""), config, config.reward, torch.device("cpu"))) == targets
    )


@pytest.mark.parametrize(
    ("whole", "tied"),
    [
        (["lm_head"], True),
        (["embed_tokens"], True),
        (["lm_head", "embed_tokens"], True),
        (["lm_head", "embed_tokens", "norm", "mlp"], False),
        (["layers.1"], False),
    ],
    ids=str,
)
def test_modules_to_save_take_plain_pefts_step_and_merge(sft_of, tmp_path, whole, tied):
    base = families.checkpoint(tmp_path / "base", tie_word_embeddings=tied)
    settings = LORA | {"lora_modules_to_save": whole, "gradient_checkpointing": True, "learning_rate": 1.0}
    trainer, samples = sft_of(base, **settings)
    assert (trainer.module.mode is ForwardMode.PACKED) == (whole != ["layers.1"])  # a copy keeps its own attention
    assert all(any(f".{module}.modules_to_save." in name for name in trainer.engine.trained) for module in whole)
    trainer.train_step(samples)
    plain = in_plain_peft(trainer, base, tmp_path / "final")
    oracles.assert_takes_the_plain_step(trainer, samples, plain)

    config = load_config(SftConfig, settings, {"model_name_or_path": base})
    merge(config, tmp_path / "final", tmp_path / "merged", (), None)
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(oracles.sft_loss(merged, samples), oracles.sft_loss(plain, samples))

    catalog = ModelCatalog(False)
    frozen, shape = (catalog.shape(catalog.find(base, ""), 9, own) for own in (None, config))
    assert shape.trainable == sum(parameter.numel() for parameter in trainer.engine.trained.values())
    if whole == ["lm_head"]:
        assert shape.trainable_output == tiny.VOCABULARY * 32 == shape.trainable - (shape.active - frozen.active)


def test_a_policy_with_a_trained_output_layer_is_still_its_own_reference(policy_of, setup_of, files, alone, tmp_path):
    settings = LORA | {"lora_modules_to_save": ["lm_head", "embed_tokens"], "learning_rate": 0.1}
    policy, base = policy_of(**settings), AutoModelForCausalLM.from_pretrained(files.policy)
    assert setup_of(**settings).shares_reference
    assert list(NativeSampler(setup_of(**settings), alone).trained) == [
        e.name for e in policy.weight_sender.manifest.entries
    ]

    def summed(logprobs):
        return [[logprobs[group.position, sample].sum() for sample in range(2)] for group in GROUPS]

    expected, heads = oracles.sequence_logprobs(base, GROUPS).detach(), []
    for _ in range(2):
        reference = logprobs_of(policy, GROUPS, as_reference=True)
        np.testing.assert_allclose(summed(reference), expected, atol=1e-5)
        training.train_step(policy, GROUPS, np.array([[1.0, 0], [0, 2]]), reference)
        heads.append(policy.runner.model.head.weight.detach().clone())
    assert not torch.equal(*heads)
    trained = oracles.sequence_logprobs(in_plain_peft(policy, files.policy, tmp_path), GROUPS).detach()
    np.testing.assert_allclose(summed(logprobs_of(policy, GROUPS)), trained, atol=1e-4)
    assert (trained - expected).abs().max() > 0.1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lora_modules_to_save": "lm_haed"}, "no module of the model. Did you mean `lm_head`"),
        ({"lora_modules_to_save": "layers"}, "no layer with weights"),
        ({"lora_modules_to_save": ["mlp", "up_proj"]}, "which is part of it"),
        ({"lora_modules_to_save": "up_proj", "load_in_4bit": True}, "quantised and cannot be trained"),
        ({"lora_modules_to_save": "lm_head", "rollout.engine": "vllm"}, "vLLM takes only LoRA matrices"),
        ({"lora_target_modules": ["q_proj", "w_proj"]}, "holds `w_proj`"),
        ({"lora_target_modules": "w_proj"}, "Cannot add LoRA"),
    ],
)
def test_what_cannot_be_trained_is_refused_before_weights_load(setup_of, changes, message):
    with pytest.raises(UserError, match=message):
        setup_of(**LORA, **changes)


def test_a_saved_adapter_keeps_its_own_modules_to_save(sft_of, files, tmp_path):
    trainer, samples = sft_of(files.policy, **LORA, lora_modules_to_save="lm_head")
    trainer.train_step(samples)
    plain = in_plain_peft(trainer, files.policy, tmp_path)
    oracles.assert_takes_the_plain_step(sft_of(str(tmp_path), lora_modules_to_save="lm_head")[0], samples, plain)
    with pytest.raises(UserError, match=r"holds `embed_tokens`, which the adapter .* does not train"):
        sft_of(str(tmp_path), lora_modules_to_save="embed_tokens")


def test_an_adapter_whose_matrices_would_be_left_out_is_refused(sft_of, files, tmp_path):
    sft_of(files.policy, **LORA)[0].export(tmp_path)
    tensors = load_file(file := tmp_path / "adapter_model.safetensors")
    save_file({name.replace(".layers.1.", ".text.layers.1."): tensor for name, tensor in tensors.items()}, file)
    sft_of(str(tmp_path))  # B is still 0, so nothing is lost
    save_file({name: tensor + 1 for name, tensor in load_file(file).items()}, file)
    with pytest.raises(UserError, match=r"no layer for 4 of its tensors, such as .*text\.layers\.1"):
        sft_of(str(tmp_path))


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q_proj", "qkv"]},
        {"target_modules": "all-linear", "alpha_pattern": {r".*\.language_model\..*up_proj": 32}},
        {"target_modules": r"model\.language_model\..*\.up_proj", "modules_to_save": ["language_model.norm"]},
    ],
    ids=["names", "all-linear", "a pattern and a whole module"],
)
def test_an_adapter_from_the_class_with_a_vision_tower_acts_on_the_language_model(
    sft_of, policy_of, files, tmp_path, settings
):
    whole = AutoModelForImageTextToText.from_pretrained(families.checkpoint(tmp_path / "base", "qwen3_5"))
    plain, tokenizer = get_peft_model(whole, LoraConfig(**settings)).eval(), {"tokenizer_name_or_path": files.policy}
    for weight in (weight for weight in plain.parameters() if weight.requires_grad):
        weight.data += 0.1 * torch.randn_like(weight)
    trainer, samples = sft_of(adapter := tiny.save(tmp_path / "adapter", plain), **tokenizer)
    assert trainer.train_step(samples)["loss"] == pytest.approx(oracles.sft_loss(plain, samples).item(), rel=1e-5)

    trainer.export(final := tmp_path / "final")
    assert sft_of(str(final), **tokenizer)[0].eval_step(samples) == pytest.approx(trainer.eval_step(samples), rel=1e-5)
    merge(load_config(SftConfig, {"model_name_or_path": adapter}), tmp_path / "adapter", tmp_path / "merged", (), None)
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(oracles.sft_loss(merged, samples), oracles.sft_loss(plain, samples))
    catalog = ModelCatalog(False)
    assert catalog.shape(catalog.find(adapter, ""), 8).parameters == oracles.weights(trainer.module.model).numel()

    policy = policy_of(model_name_or_path=adapter, **tokenizer)
    if "modules_to_save" not in settings:  # the policy is then its own reference
        expected = oracles.sequence_logprobs(plain, GROUPS).detach()
        np.testing.assert_allclose(logprobs_of(policy, GROUPS, as_reference=True).sums(GROUPS), expected, atol=1e-4)


def test_an_adapter_with_the_names_of_transformers_4_is_read_whole_for_either_head(ranking_of, tmp_path):
    whole = AutoModelForCausalLM.from_pretrained(families.checkpoint(tmp_path / "base", "gemma3"))
    plain = get_peft_model(whole, LoraConfig(target_modules=["up_proj"], init_lora_weights=False)).eval()
    whole.get_input_embeddings().weight.data *= 2
    plain.save_pretrained(tmp_path, save_embedding_layers=True)
    tensors = load_file(file := tmp_path / "adapter_model.safetensors")
    old = {name.replace("model.language_model.", "language_model.model."): x for name, x in tensors.items()}
    assert old.keys() != tensors.keys()
    # An export may hold a tensor under both names, and then the new one is the trained one.
    twice = next(name for name in tensors if "lora_B" in name)
    old[twice.replace("model.language_model.", "language_model.model.")] = 0 * tensors[twice]
    save_file(old | {twice: tensors[twice]}, file)

    spec, cpu, ids = find_model(str(tmp_path), ""), torch.device("cpu"), torch.tensor([[1, 5, 6, 7]])
    config = ranking_of(model_name_or_path=str(tmp_path))[0].config
    expected = whole.base_model(input_ids=ids)[0]
    for model in (load_causal(spec, config, cpu), load_trainable_classifier(spec, config, config.reward, cpu)):
        torch.testing.assert_close(model.get_base_model().base_model(input_ids=ids)[0], expected)


def test_a_scale_whose_layers_cannot_be_told_is_refused(sft_of, files, tmp_path):
    whole = AutoModelForImageTextToText.from_pretrained(families.checkpoint(tmp_path / "base", "qwen3_5"))
    lora = LoraConfig(target_modules=["up_proj"], alpha_pattern={r"model\.(language_model|visual)\..*": 64})
    with pytest.raises(UserError, match="cannot tell which layers its pattern"):
        sft_of(tiny.save(tmp_path, get_peft_model(whole, lora)), tokenizer_name_or_path=files.policy)


def test_a_hidden_layer_within_the_head_is_not_taken_for_the_vocabulary(sft_of, tmp_path):
    config = AutoConfig.for_model("modernbert-decoder", **families.TEXT | {"pad_token_id": 0})
    base = tiny.save(tmp_path / "base", AutoModelForCausalLM.from_config(config), tiny.word_tokenizer())
    sft_of(base, **LORA, lora_target_modules=["dense", "q_proj"])[0].export(tmp_path / "adapter")
    assert find_model(str(tmp_path / "adapter"), "").resized_to is None


def test_an_adapter_of_another_base_is_refused(sft_of, files, tmp_path):
    sft_of(files.policy, **LORA)[0].export(tmp_path / "adapter")
    file, wider = tmp_path / "adapter/adapter_config.json", tiny.causal(hidden_size=48)
    other = {"base_model_name_or_path": tiny.save(tmp_path / "other", wider, tiny.word_tokenizer())}
    file.write_text(json.dumps(json.loads(file.read_text()) | other))
    with pytest.raises(UserError, match=r"does not fit .* has another shape"):
        sft_of(str(file.parent))
