"""The doctor's check of the top-k log-probs that distillation takes from the chunked output layer."""

import torch
from torch import Tensor, nn

from rloom.doctor.results import Finding, Findings
from rloom.models.head import ChunkedHead, LogitRule
from rloom.models.head_columns import LumpedColumns, TopKColumns

_TOKENS, _WIDTH, _K = 300, 64, 16  # so many tokens give several chunks
_TEMPERATURE = 0.8
_LOGPROB_LIMIT, _GRADIENT_LIMIT = 4e-4, 1e-4  # as in the other checks, where plain transformers is exact


def check_head_columns(device: torch.device, dtype: torch.dtype, vocabulary: int) -> Findings:
    """Compare a teacher's top-k log-probs, and a student's with their gradient, with those of whole fp64 logits."""
    generator = torch.Generator().manual_seed(0)
    output = nn.Linear(_WIDTH, vocabulary, bias=False, device="meta")
    output.weight = nn.Parameter((0.3 * torch.randn(vocabulary, _WIDTH, generator=generator)).to(device, dtype))
    hidden = torch.randn(_TOKENS, _WIDTH, generator=generator).to(device, dtype).requires_grad_()
    targets = torch.randint(vocabulary, (_TOKENS,), generator=generator).to(device)
    upstream = torch.randn(_TOKENS, _K + 2, generator=generator).to(device)
    head, inputs = ChunkedHead(output, LogitRule(_TEMPERATURE)), (hidden, output.weight)

    with torch.no_grad():
        table, _ = head(hidden, targets, entropy=False, columns=TopKColumns(_K, vocabulary))
    ids, teacher = table[:, 1 : _K + 1].long(), table[:, _K + 1 :]
    student, _ = head(hidden, targets, entropy=False, columns=LumpedColumns(ids))

    exact_inputs = [tensor.detach().double().requires_grad_() for tensor in inputs]
    logprobs = (exact_inputs[0] @ exact_inputs[1].T / _TEMPERATURE).log_softmax(dim=1)
    at_ids = logprobs.gather(1, ids)
    rest = (1 - at_ids.exp().sum(dim=1)).log()
    exact = torch.column_stack([logprobs.gather(1, targets[:, None]), at_ids, rest])
    # Rounding may swap two ids that are nearly tied, so the teacher's are judged by their log-probs.
    likeliest = torch.column_stack([logprobs.topk(_K).values, rest])

    for model, errors in (("teacher", teacher - likeliest), ("student", student - exact)):
        yield Finding.of_error(f"largest error of the {model}'s log-probs", errors.abs().max().item(), _LOGPROB_LIMIT)
    gradient, expected = _gradient(student * upstream, *inputs), _gradient(exact * upstream, *exact_inputs)
    error = float((gradient - expected).norm() / expected.norm())
    yield Finding.of_error("relative error of the gradient", error, max(_GRADIENT_LIMIT, torch.finfo(dtype).eps))


def _gradient(values: Tensor, *inputs: Tensor) -> Tensor:
    return torch.cat([gradient.flatten() for gradient in torch.autograd.grad(values.sum(), inputs)])
