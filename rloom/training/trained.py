"""A model's trained parameters, as two copies of it must agree on them."""

from collections.abc import Mapping

from torch import nn

from rloom.training.zero import whole_size

Manifest = list[tuple[str, int, str]]  # name, elements and dtype


def trained_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def manifest_of(parameters: Mapping[str, nn.Parameter]) -> Manifest:
    return [(name, whole_size(own), str(own.dtype).removeprefix("torch.")) for name, own in parameters.items()]


def by_dtype(parameters: Mapping[str, nn.Parameter]) -> list[tuple[list[nn.Parameter], int]]:
    """Each with its count of elements. In a bfloat16 model, some routers of experts stay in fp32."""
    dtypes = dict.fromkeys(parameter.dtype for parameter in parameters.values())
    kinds = [[parameter for parameter in parameters.values() if parameter.dtype == dtype] for dtype in dtypes]
    return [(kind, sum(map(whole_size, kind))) for kind in kinds]
