"""The contracts of torch's GPU attention kernels, in plain torch, to stand in for them on a CPU."""

import torch


def _scores(query, key, visible, scale):
    """[..., heads, tokens, width] inputs. `visible` is additive."""
    return scale * query @ key.repeat_interleave(query.shape[-3] // key.shape[-3], dim=-3).mT + visible


def _weighted(probabilities, value):
    return probabilities @ value.repeat_interleave(probabilities.shape[-3] // value.shape[-3], dim=-3)


@torch.enable_grad()
def _gradients(upstream, inputs, output, lse, visible, scale):
    """A fused backward pass trusts the output and the log-sum-exp that it is given."""
    query, key, value = (x.detach().requires_grad_() for x in inputs)
    probabilities = (_scores(query, key, visible, scale) - lse[..., None]).exp()
    total = (_weighted(probabilities, value) - probabilities.sum(dim=-1, keepdim=True) * output.detach()) * upstream
    return torch.autograd.grad(total.sum(), (query, key, value))


def _varlen_mask(cu_q, cu_k, max_q, max_k, window_size, diagonal=1):
    """Each sequence by itself, with its last query on its last key."""
    assert cu_q.dtype == cu_k.dtype == torch.int32
    assert (max_q, max_k, window_size[1]) == (cu_q.diff().max(), cu_k.diff().max(), 0)
    blocks = []
    for queries, keys in zip(cu_q.diff().tolist(), cu_k.diff().tolist(), strict=True):
        own = diagonal * (keys - queries)
        blocks.append(
            torch.ones(queries, keys).tril(own).triu(own - window_size[0] if window_size[0] >= 0 else -queries)
        )
    return torch.block_diag(*blocks).log()


def varlen_by_definition(
    query, key, value, *sequences, scale, window_size, enable_gqa=False, return_aux=None, diagonal=1
):
    assert enable_gqa or query.shape[1] == key.shape[1]
    query, key, value = (x.transpose(0, 1) for x in (query, key, value))
    scores = _scores(query, key, _varlen_mask(*sequences, window_size, diagonal), scale)
    output = _weighted(scores.softmax(dim=-1), value).transpose(0, 1)
    return (output, scores.logsumexp(dim=-1).detach()) if return_aux else output


def varlen_backward_by_definition(upstream, query, key, value, output, lse, *rest):
    *sequences, is_causal, _, scale, window_size = rest
    assert is_causal == (window_size == [-1, 0])
    assert all(x.is_contiguous() for x in (upstream, output, lse))
    upstream, output, *inputs = (x.transpose(0, 1) for x in (upstream, output, query, key, value))
    gradients = _gradients(upstream, inputs, output, lse, _varlen_mask(*sequences, window_size), scale)
    return tuple(x.transpose(0, 1) for x in gradients)


def _efficient_mask(query, key, bias, is_causal):
    assert query.shape[:2] == key.shape[:2]
    assert key.stride(1) > 0
    if bias is None:
        return torch.ones(query.shape[2], key.shape[2]).tril(0 if is_causal else key.shape[2]).log()
    assert bias.shape == (*query.shape[:3], key.shape[2])
    assert (bias.stride(2) % 16, is_causal) == (0, False)
    return bias


def efficient_by_definition(query, key, value, bias, with_lse, dropout, is_causal, *, scale):
    assert (with_lse, dropout) == (True, 0)
    scores = _scores(query, key, _efficient_mask(query, key, bias, is_causal), scale)
    lse = torch.nn.functional.pad(scores.logsumexp(dim=-1), (0, -query.shape[2] % 32), value=torch.inf)
    return scores.softmax(dim=-1) @ value, lse, None, None


def efficient_backward_by_definition(upstream, query, key, value, bias, output, lse, *rest, scale):
    assert output.transpose(1, 2).is_contiguous()
    assert (lse.is_contiguous(), lse.shape[2] % 32) == (True, 0)
    mask = _efficient_mask(query, key, bias, is_causal=rest[-1])
    return *_gradients(upstream, (query, key, value), output, lse[..., : query.shape[2]], mask, scale), None
