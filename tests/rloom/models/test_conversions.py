"""ZeRO-3 loads, saves and sends the tensors that any other stage does, under the same names."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from rloom.config.schema import Role, WeightSettings
from rloom.engine.zero import full_copy, partitioned_loading
from rloom.models.export import export
from rloom.models.loading import load_causal, load_frozen_classifier
from rloom.models.spec import ModelSpec
from rloom.rollout.weight_sync import WeightSender
from tests import families, tiny

CPU = torch.device("cpu")


def loaded(spec, stage):
    with partitioned_loading(Role(zero_stage=stage), "float32", CPU):
        return load_causal(spec, WeightSettings(dtype="float32"), CPU)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_5_text", *families.TOWERS])
def test_a_sharded_model_is_saved_and_sent_to_vllm_as_a_whole_one(alone, tmp_path, family):
    spec, results = ModelSpec(families.checkpoint(tmp_path / "base", family)), []
    for stage in (0, 3):
        export(model := loaded(spec, stage), spec, folder := tmp_path / str(stage), writes=True)
        sender = WeightSender(model, as_saved=True)
        sent = [tensor.clone() for tensor in sender.tensors()]
        results.append((sender.manifest, load_file(folder / "model.safetensors"), sent))
    (manifest, *whole), (sharded_manifest, *sharded) = results
    assert sharded_manifest == manifest
    assert_equal(sharded, whole)


def test_a_sharded_encoder_is_saved_as_it_was_loaded(alone, tmp_path):
    spec = ModelSpec(tiny.save(tmp_path / "base", tiny.classifier()))
    model = load_frozen_classifier(spec, 1, None, Role(zero_stage=3), "float32", CPU)
    export(model, spec, tmp_path / "final", writes=True)
    assert_equal(*(load_file(tmp_path / name / "model.safetensors") for name in ("final", "base")))


def test_experts_that_a_checkpoint_holds_transposed_are_turned_when_sharded(alone, tmp_path):
    spec = ModelSpec(families.checkpoint(tmp_path, "qwen3_vl_moe"))
    tensors = load_file(file := tmp_path / "model.safetensors")
    expected = {name: tensor.clone() for name, tensor in tensors.items() if name.endswith("experts.down_proj")}
    turned = {name: tensor.transpose(1, 2).contiguous() for name, tensor in expected.items()}
    save_file({name: tensor.clone() for name, tensor in tensors.items()} | turned, file, {"format": "pt"})
    model = loaded(spec, 3)
    assert expected
    assert_equal({name: full_copy(model.get_parameter(name), True) for name in expected}, expected)
