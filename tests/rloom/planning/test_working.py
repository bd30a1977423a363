import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rloom.config.schema import Role
from rloom.engine.microbatches import runs_of_branches
from rloom.models.causal import CausalLM, ForwardMode
from rloom.models.packing import Row, pack
from rloom.planning.footprint import Layout
from rloom.planning.models import shape_of
from rloom.planning.working import cache_bytes, layer_bytes, microbatch_tokens
from rloom.planning.workloads import SequenceLoad
from rloom.rollout.kv_cache import CacheSize
from rloom.rollout.paged_decoder import PagedDecoder
from tests import tiny

CPU = torch.device("cpu")
SIZES = {"vocab_size": 32, "hidden_size": 96, "intermediate_size": 192, "head_dim": 24, "pad_token_id": None}
SIZES |= {"num_attention_heads": 6, "num_key_value_heads": 2, "num_hidden_layers": 2, "eos_token_id": 2}
DELTA = {"linear_num_key_heads": 2, "linear_key_head_dim": 40, "linear_num_value_heads": 4, "linear_value_head_dim": 48}
DELTA |= {"layer_types": ["linear_attention", "full_attention"]}
WINDOW = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 17}
MODELS = {
    "llama": {},
    "gpt_neox": {"head_dim": 16, "num_key_value_heads": 6, "intermediate_size": 384},
    "qwen3": {},
    "mistral": {"sliding_window": 17},
    "gemma2": WINDOW,
    "gemma3_text": WINDOW,
    "gpt_oss": WINDOW | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_5_text": DELTA,
    "qwen3_next": DELTA | tiny.EXPERTS | {"shared_expert_intermediate_size": 32},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_multiple_of": 16},
}


def packed(architecture, dtype, repeats=1):
    """A model that has each of its two layers so many times."""
    settings = SIZES | MODELS[architecture] | {"num_hidden_layers": 2 * repeats}
    if "layer_types" in settings:
        settings["layer_types"] = settings["layer_types"] * repeats
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **settings))
    module = CausalLM(model.to(getattr(torch, dtype)), 1.0)
    module.set_mode(ForwardMode.PACKED)
    return module


@pytest.mark.parametrize(("dtype", "static"), [("float32", False), ("bfloat16", True)])
@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "gpt_oss", "qwen3_5_text", "lfm2"])
@torch.no_grad()
def test_the_cache_and_the_states_are_those_of_the_decoder_at_full_length(architecture, dtype, static):
    """With static shapes, as on a GPU."""
    module, prompt = packed(architecture, dtype), 512 if static else 64
    rows = [Row(np.ones(prompt, np.int32), [np.ones(0, np.int32)] * 2)] * 3
    decoder = PagedDecoder(module, CacheSize.of(rows, 6, 64, static), 1024, CPU, static)
    decoder.admit(rows)
    peak = 0
    for _ in range(63):
        decoder.step(torch.ones(6, dtype=torch.int64))
        peak = max(peak, decoder.cache_bytes)
    load, layout = SequenceLoad(prompt, 64, samples=2, groups=3), Layout(Role(workers=1), dtype, cuda=static)
    shape = shape_of(module.pretrained, load.longest)
    planned = cache_bytes(shape, load, layout, max_batch_size=7)
    if "sliding_window" in MODELS[architecture]:  # whether a window lies in one page or two depends on the lengths
        assert peak <= planned < 1.25 * peak
    else:
        assert planned == peak


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("architecture", MODELS)
def test_a_layers_activations_are_near_what_autograd_keeps(architecture, dtype):
    def kept(module):
        storages, weights = {}, {parameter.data_ptr() for parameter in module.parameters()}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            module(batch=pack([Row(np.ones(56, np.int32), [np.ones(49, np.int32)] * 4)], CPU))
        return sum(storage.nbytes() for address, storage in storages.items() if address not in weights)

    once, twice = (packed(architecture, dtype, repeats) for repeats in (1, 2))
    load, layout = SequenceLoad(56, 48, samples=4), Layout(Role(workers=1), dtype, cuda=False)
    planned = (56 + 4 * 48) * sum(layer_bytes(shape_of(once.pretrained, load.longest), load, layout))
    assert planned == pytest.approx(kept(twice) - kept(once), rel=0.1)


@pytest.mark.parametrize("prompt", [20, 60, 90, 150])
def test_a_microbatch_has_room_for_the_branches_of_a_long_prompt(prompt):
    largest = prompt + 10 * max(map(len, runs_of_branches(prompt, [10] * 16, budget=100, packed=True)))
    assert microbatch_tokens(shape_of(tiny.causal(), 160), SequenceLoad(prompt, 10, 16), 100, workers=1) == largest


def test_a_microbatch_is_the_budget_unless_a_sequence_is_longer_or_the_step_shorter():
    shape = shape_of(tiny.causal(), 40)
    assert microbatch_tokens(shape, SequenceLoad(30, 10, 4), budget=100, workers=2) == 100
    assert microbatch_tokens(shape, SequenceLoad(30, 10, 4), budget=8, workers=2) == 40
    assert microbatch_tokens(shape, SequenceLoad(30, 10, 4, groups=2), budget=100, workers=2) == 70


def test_a_model_that_cannot_be_packed_caches_each_samples_prompt():
    model, layout = tiny.causal(attention_chunk_size=4), Layout(Role(workers=1), "float32", cuda=False)
    shared, copied = (cache_bytes(shape_of(model, longest), SequenceLoad(32, 16, 4), layout, 4) for longest in (4, 48))
    assert shared / copied == (32 + 4 * 16) / (4 * 48)


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_every_architecture_is_planned_with_all_of_its_layers(architecture):
    build = tiny.classifier if "bert" in architecture else tiny.causal
    shape, layout = shape_of(build(architecture), 40), Layout(Role(workers=1), "bfloat16", cuda=True)
    layers = layer_bytes(shape, SequenceLoad(30, 10, 4), layout)
    assert len(layers) == 2 and min(layers) > 2 * shape.feed_forward > 0
    assert shape.recurrent.count == (architecture in tiny.RECURRENT)
