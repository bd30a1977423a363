import json

import pytest
import torch

from rloom.config.schema import ModelSettings
from rloom.errors import UserError
from rloom.planning.models import ModelCatalog
from tests.rloom.planning.published import SHAPES, folder_of


def by_formula(shape):
    kind, hidden, inner = shape["model_type"], shape["hidden_size"], shape["intermediate_size"]
    embeddings = shape["vocab_size"] * hidden * (1 if shape["tie_word_embeddings"] else 2)
    if kind == "gpt_neox":  # every matrix has a bias, and so has every norm
        layer = 4 * hidden * (hidden + 1) + 2 * hidden * inner + inner + hidden + 4 * hidden
        return embeddings + shape["num_hidden_layers"] * layer + 2 * hidden
    width = shape.get("head_dim", hidden // shape["num_attention_heads"])
    queries, keys = shape["num_attention_heads"] * width, shape["num_key_value_heads"] * width
    extra = {"llama": 0, "qwen2": queries + 2 * keys, "qwen3": 2 * width}[kind]  # biases; norms of queries and keys
    layer = 2 * hidden * (queries + keys) + 3 * hidden * inner + 2 * hidden + extra
    return embeddings + shape["num_hidden_layers"] * layer + hidden


def shape_at(folder, training=None, classifier=False):
    catalog = ModelCatalog(trust_remote_code=False)
    settings = None if training is None else ModelSettings(model_name_or_path=folder, **training)
    return catalog.shape(catalog.find(folder, "key", classifier=classifier), 512, settings)


@pytest.mark.parametrize("name", SHAPES)
def test_parameter_counts_are_exact(tmp_path, name):
    shape = shape_at(folder_of(tmp_path, name), {})
    assert shape.parameters == shape.trainable == by_formula(SHAPES[name])


def test_the_formula_gives_well_known_totals():
    totals = {"llama-2-7b": 6_738_415_616, "llama-3.1-70b": 70_553_706_496, "pythia-1b": 1_011_781_632}
    assert {name: by_formula(SHAPES[name]) for name in totals} == totals


def test_a_classifier_has_a_head_in_place_of_the_output_layer(tmp_path):
    shape = shape_at(folder_of(tmp_path, "pythia-1b"), {}, classifier=True)
    assert shape.parameters == by_formula(SHAPES["pythia-1b"]) - 50304 * 2048 + 2048


def test_an_adapter_is_counted_from_its_config_and_leaves_the_seed_alone(tmp_path):
    base, adapter = folder_of(tmp_path, "llama-3.2-1b"), tmp_path / "adapter"
    adapter.mkdir()
    lora = {"peft_type": "LORA", "base_model_name_or_path": base, "r": 4, "target_modules": ["q_proj"]}
    (adapter / "adapter_config.json").write_text(json.dumps(lora))
    before = torch.get_rng_state()
    new = shape_at(base, {"use_peft": True, "lora_r": 4, "lora_target_modules": "q_proj"})
    assert torch.equal(torch.get_rng_state(), before)
    assert new == shape_at(str(adapter), {})
    assert new.trainable == 16 * 2 * 4 * 2048 == new.parameters - by_formula(SHAPES["llama-3.2-1b"])
    assert new.quantizable == by_formula(SHAPES["llama-3.2-1b"]) - 128256 * 2048 - 33 * 2048
    assert shape_at(str(adapter)).trainable == 0


def test_a_folder_without_a_config_is_the_users_mistake(tmp_path):
    with pytest.raises(UserError, match="`key`: cannot load"):
        shape_at(str(tmp_path))


@pytest.mark.parametrize(
    ("slip", "message"),
    [({"hidden_size": "x"}, "is invalid: .*hidden_size"), ({"num_attention_heads": 0}, "Cannot build")],
)
def test_so_is_a_config_that_makes_no_model(tmp_path, slip, message):
    with pytest.raises(UserError, match=message):
        shape_at(folder_of(tmp_path, "qwen2.5-7b", **slip))
