"""A platform plugin that runs vLLM's own CUDA wheel on a CPU: its scheduler, GPU model runner, loaders and sampler.

Triton's interpreter runs the kernels. Attention and the delta rule, which are compiled code, are written out here.
"""

import inspect

import torch
import torch.nn.functional as F
from vllm.platforms.cpu import CpuPlatform


def register():
    return f"{__name__}.InterpretedPlatform"


class InterpretedPlatform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        torch.ops._C.init_cpu_memory_env = lambda nodes: None

    @classmethod
    def register_triton_kernel_overrides(cls):
        """They tune compiled kernels."""

    @classmethod
    def check_and_update_config(cls, config):
        from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
        from vllm.v1.attention.backends.cpu_attn import ops

        config.compilation_config.custom_ops = ["none"]
        config.kernel_config.enable_jit_warmup = False
        super().check_and_update_config(config)
        ops.cpu_attn_get_scheduler_metadata = lambda **_: None
        ops.cpu_attn_reshape_and_cache, ops.cpu_attention_with_kv_cache = store, attend
        # vLLM makes an operator of it, and reads the schema from the original's annotations.
        delta_rule.__signature__ = inspect.signature(gdn_attention.cpu_gdn_attention_core, eval_str=True)
        gdn_attention.cpu_gdn_attention_core = delta_rule


def store(keys, values, key_cache, value_cache, slots, isa, **_):
    """The caches are [blocks, heads, tokens of a block, width]."""
    [real], size = torch.where(slots >= 0), key_cache.shape[2]
    for new, cache in ((keys, key_cache), (values, value_cache)):
        cache[slots[real] // size, :, slots[real] % size] = new[real]


def attend(query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, sliding_window, **_):
    starts = query_start_loc.tolist()
    for start, end, length, blocks in zip(starts, starts[1:], seq_lens.tolist(), block_table, strict=False):
        used = blocks[: -(-length // key_cache.shape[2])]
        keys, values = (cache[used].transpose(0, 1).flatten(1, 2)[:, :length] for cache in (key_cache, value_cache))
        distance = torch.arange(length - (end - start), length)[:, None] - torch.arange(length)
        seen = (distance >= 0) & (distance < (sliding_window if sliding_window > 0 else length))
        output[start:end] = F.scaled_dot_product_attention(
            query[start:end].transpose(0, 1), keys, values, seen, scale=scale, enable_gqa=True
        ).transpose(0, 1)


def delta_rule(inputs, b, a, output, layer_name):
    """One token at a time, from the states that vLLM's cache holds for each sequence."""
    from vllm.forward_context import get_forward_context
    from vllm.model_executor.layers.mamba.ops.cpu.gdn_attention import _conv_buffer_view, _resolve_layer_name

    context = get_forward_context()
    if context.attn_metadata is None:
        return
    layer = context.no_compile_layers[_resolve_layer_name(layer_name)]
    batch = context.attn_metadata[layer.prefix]
    starts, slots = batch.non_spec_query_start_loc.tolist(), batch.non_spec_state_indices_tensor.tolist()
    for number, (start, end, slot) in enumerate(zip(starts, starts[1:], slots, strict=False)):
        window, state = _conv_buffer_view(layer)[slot], layer.kv_cache[1][slot]  # state: [heads, value, key]
        if number >= batch.num_decodes and not batch.has_initial_state[number]:
            window.zero_(), state.zero_()
        history = torch.cat([window, inputs[start:end].T], dim=1)
        window.copy_(history[:, -window.shape[1] :])
        mixed = F.silu(F.conv1d(history, layer.conv1d.weight, groups=len(history))).T.contiguous()
        queries, keys, values = (part[0] for part in layer.rearrange_mixed_qkv(mixed))
        queries, keys = (part * (part.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for part in (queries, keys))
        for at, (query, key, value) in enumerate(zip(queries, keys, values, strict=True), start):
            state *= (-layer.A_log.exp() * F.softplus(a[at] + layer.dt_bias)).exp()[:, None, None]
            error = value - (state @ key[..., None])[..., 0]
            state += (b[at].sigmoid()[:, None] * error)[..., None] * key[:, None]
            output[at] = (state @ query[..., None])[..., 0] * key.shape[-1] ** -0.5
