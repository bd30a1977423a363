import numpy as np
import pytest
import torch

from rloom.config.schema import Role
from rloom.models.causal import CausalLM, ForwardMode
from rloom.models.packing import Row, pack
from rloom.planning.footprint import Layout, cache_bytes, layer_bytes, microbatch_tokens
from rloom.planning.models import shape_of
from rloom.planning.workloads import SequenceLoad
from rloom.rollout.kv_cache import CacheSize
from rloom.rollout.paged_decoder import PagedDecoder
from tests import tiny

CPU = torch.device("cpu")


def packed(model):
    module = CausalLM(model, 1.0)
    module.set_mode(ForwardMode.PACKED)
    return module


def test_the_cache_is_that_of_the_decoder():
    model, rows = tiny.causal(), [Row(np.ones(16, np.int32), [np.ones(47, np.int32)] * 2)] * 3
    decoder = PagedDecoder(packed(model), CacheSize.of(rows, 6, max_new_tokens=1, static=False), budget=64, device=CPU)
    with torch.no_grad():
        decoder.admit(rows)
    load, layout = SequenceLoad(16, 48, samples=2, groups=100), Layout(Role(workers=1), "float32", cuda=False)
    planned = cache_bytes(shape_of(model, 64), load, layout, max_batch_size=7)
    assert planned == pytest.approx(decoder.cache_bytes, rel=0.05)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("architecture", ["llama", "gpt_neox"])
def test_a_layers_activations_are_near_what_autograd_keeps(architecture, dtype):
    def kept(layers):
        model = tiny.causal(architecture, num_hidden_layers=layers, intermediate_size=128).to(dtype)
        sizes, weights = {}, {parameter.data_ptr() for parameter in model.parameters()}

        def note(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            packed(model)(batch=pack([Row(np.ones(24, np.int32), [np.ones(17, np.int32)] * 4)], CPU))
        return model, sum(size for address, size in sizes.items() if address not in weights)

    (_, one), (model, two) = kept(1), kept(2)
    planned = (24 + 4 * 16) * layer_bytes(shape_of(model, 40), SequenceLoad(24, 16, samples=4), dtype.itemsize)
    assert planned == pytest.approx(two - one, rel=0.1)


def test_a_microbatch_is_the_budget_unless_a_sequence_is_longer_or_the_step_shorter():
    shape = shape_of(tiny.causal(), 40)
    assert microbatch_tokens(shape, SequenceLoad(30, 10, 4), budget=100, workers=2) == 100
    assert microbatch_tokens(shape, SequenceLoad(30, 10, 4), budget=8, workers=2) == 40
    assert microbatch_tokens(shape, SequenceLoad(30, 10, 4, groups=2), budget=100, workers=2) == 70


def test_a_model_that_cannot_be_packed_caches_each_samples_prompt():
    model, layout = tiny.causal(attention_chunk_size=4), Layout(Role(workers=1), "float32", cuda=False)
    shared, copied = (cache_bytes(shape_of(model, longest), SequenceLoad(30, 10, 4), layout, 4) for longest in (4, 40))
    assert shared / copied == 70 / 160
