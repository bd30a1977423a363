import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from rloom import storage
from rloom.config.loading import load_config
from rloom.config.reward import RewardConfig
from rloom.config.sft import SftConfig
from rloom.errors import RunError
from rloom.integrations import merging
from rloom.integrations.delivery import delivering
from rloom.models.export import export
from rloom.models.loading import load_policy, load_trainable_classifier
from rloom.models.spec import ModelSpec
from rloom.rewards.formatting import InputFormat, RewardRecord
from rloom.runs.folder import TRAINING_RECORD
from tests import tiny

CPU, IDS = torch.device("cpu"), torch.tensor([[1, 5, 9, 4, 7, 12, 6]])
LORA = {"use_peft": True, "lora_target_modules": "all-linear", "dtype": "float32", "merge_lora": True}


@pytest.fixture
def trained(tmp_path):
    """A finished run whose adapter was loaded and saved as a worker does that, with its config and its outputs."""

    def build(schema, base, **changes):
        spec = ModelSpec(tiny.save(tmp_path / "base", base))
        config = load_config(schema, LORA, {"model_name_or_path": spec.base, "output_dir": tmp_path / "run"}, changes)
        if schema is RewardConfig:
            model = load_trainable_classifier(spec, config, config.reward, CPU)
        else:
            model = load_policy(spec, config, CPU, 0, False)
        with torch.no_grad():
            for parameter in filter(lambda own: own.requires_grad, model.parameters()):
                parameter += 0.05 * torch.randn_like(parameter)
            export(model, spec, tmp_path / "run/final", True)
            (tmp_path / "run/progress").mkdir()
            (tmp_path / "run" / TRAINING_RECORD).write_text("{}")
            return config.model_copy(update={"dtype": "auto"}), model(IDS).logits

    return build


def merge(config, **ids):
    with delivering(config, **ids):
        pass


def loaded(architecture, folder):
    model, report = architecture.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()) and not hasattr(model, "peft_config")
    return model


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("llama", {}),
        ("llama", {"lora_target_modules": ["q_proj", "lm_head"]}),
        ("llama", {"load_in_4bit": True}),
        ("gpt2", {"load_in_4bit": True}),
    ],
    ids=["plain", "tied output layer", "QLoRA", "QLoRA on Conv1D"],
)
def test_a_merged_policy_gives_the_adapters_logits(trained, tmp_path, architecture, changes):
    config, expected = trained(SftConfig, tiny.causal(architecture, tie_word_embeddings=True), **changes)
    merge(config, stop_ids=[7])
    model = loaded(AutoModelForCausalLM, tmp_path / "run/final/merged")
    torch.testing.assert_close(model(IDS).logits, expected, rtol=1e-4, atol=1e-4)
    assert model.generation_config.eos_token_id == [tiny.EOS, 7]


def test_over_int8_it_is_as_near_as_the_rounding_of_activations_allows(trained, tmp_path):
    config, expected = trained(SftConfig, base := tiny.causal(), load_in_8bit=True)
    merge(config)
    logits = loaded(AutoModelForCausalLM, tmp_path / "run/final/merged")(IDS).logits
    assert (logits - expected).norm() < 0.1 * (base(IDS).logits - expected).norm()


@pytest.mark.parametrize(
    ("base", "changes"),
    [
        (lambda: tiny.causal(), {"load_in_4bit": True}),
        (lambda: tiny.classifier(num_labels=3), {}),
        (lambda: tiny.classifier("deberta-v2").deberta, {}),
    ],
    ids=["QLoRA on a language model", "another head", "no pooler"],
)
def test_a_merged_reward_model_gives_the_adapters_scores(trained, tmp_path, base, changes):
    config, expected = trained(RewardConfig, base(), **changes)
    record = RewardRecord(input=InputFormat(style="concat", max_length=9), quantization=config.quantization)
    record.save(tmp_path / "run/final")
    merge(config, pad_id=0)
    model = loaded(AutoModelForSequenceClassification, tmp_path / "run/final/merged")
    torch.testing.assert_close(model(torch.cat([IDS, IDS])).logits[:1], expected, rtol=1e-4, atol=1e-4)
    saved = json.loads((tmp_path / "run/final/merged/reward_model.json").read_text())
    assert RewardRecord.model_validate(saved) == record.model_copy(update={"quantization": None})


@pytest.mark.parametrize(("asked", "dtype"), [("auto", torch.bfloat16), ("float32", torch.float32)])
def test_it_has_the_runs_precision_unless_told(trained, tmp_path, asked, dtype):
    merge(trained(SftConfig, tiny.causal(), dtype="bfloat16", merge_dtype=asked)[0])
    assert loaded(AutoModelForCausalLM, tmp_path / "run/final/merged").dtype == dtype


def test_a_failed_merge_leaves_no_half_model_and_is_tried_again(trained, tmp_path):
    config, _ = trained(SftConfig, tiny.causal())
    (tmp_path / "base").rename(tmp_path / "moved")
    with pytest.raises(RunError, match=r"(?s)The merge failed.*tries again"):
        merge(config)
    assert not (tmp_path / "run/final/merged").exists()
    (tmp_path / "moved").rename(tmp_path / "base")
    merge(config)
    assert (tmp_path / "run/final/merged/model.safetensors").exists()


@pytest.mark.ray
def test_an_adapter_in_an_object_store_is_merged_there(trained, tmp_path):
    config, expected = trained(SftConfig, tiny.causal())
    run = storage.location(f"memory://bucket/{tmp_path.name}")
    run.fs.put(str(tmp_path / "run"), run.path, recursive=True)
    merge(config.model_copy(update={"output_dir": str(run)}))
    with storage.fetched(run / "final/merged") as folder:
        torch.testing.assert_close(loaded(AutoModelForCausalLM, folder)(IDS).logits, expected, rtol=1e-4, atol=1e-4)


def test_a_model_that_is_merged_from_an_object_store_keeps_its_named_chat_templates(files, store, tmp_path):
    tokenizer, config = tiny.word_tokenizer(), load_config(SftConfig, {"model_name_or_path": files.policy})
    tokenizer.chat_template = {"default": tiny.CHAT_TEMPLATE, "tool_use": "{{ tools }}"}
    with storage.staged(stored := storage.location(store.url) / "final") as folder:
        tiny.save(folder, get_peft_model(AutoModelForCausalLM.from_pretrained(files.policy), LoraConfig()), tokenizer)
    with storage.fetched(stored) as final:
        merging.merge(config, final, tmp_path / "merged", (), None)
    assert AutoTokenizer.from_pretrained(tmp_path / "merged").chat_template == tokenizer.chat_template
