import pytest
import torch

from rloom.config.schema import Role, TrainingSettings
from rloom.engine.engine import TrainingEngine
from rloom.engine.zero import full_copy
from tests import oracles

LAYOUTS = [(1, "none"), (1, "optimizer"), (2, "none"), (2, "optimizer"), (3, "none"), (3, "parameters"), (3, "all")]


class Affine(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = torch.nn.Parameter(torch.ones(2, 4)), torch.nn.Parameter(torch.ones(2))

    def forward(self, *, x):
        return (self.weight.float() @ x + self.bias.float()).square().sum()


class Linear(Affine):
    def forward(self, *, x):
        return (self.weight.float().sum() + self.bias.float().sum()) * x


def engine_of(module, alone, stage, offload, dtype, **settings):
    training = TrainingSettings(**{"max_steps": 1000, "lr_scheduler_type": "constant"} | settings)
    return TrainingEngine(module, Role(zero_stage=stage, offload=offload), dtype, alone, training)


def values(module):
    return oracles.flat(full_copy(parameter, True) for parameter in module.parameters())


@pytest.mark.parametrize(("stage", "offload"), [(0, "none"), *LAYOUTS])
def test_every_stage_scales_clips_decays_and_schedules_as_torch_does(alone, stage, offload):
    settings = {"learning_rate": 0.1, "weight_decay": 0.3, "max_grad_norm": 5, "adam_epsilon": 1.0}
    settings |= {"adam_beta1": 0.7, "adam_beta2": 0.8}
    schedule = {"lr_scheduler_type": "linear", "warmup_steps": 1, "max_steps": 5}
    engine = engine_of(Affine(), alone, stage, offload, "float32", **settings, **schedule)
    plain = Affine()
    groups = [{"params": [plain.weight], "weight_decay": 0.3}, {"params": [plain.bias]}]
    optimizer = torch.optim.AdamW(groups, betas=(0.7, 0.8), eps=1.0, weight_decay=0)
    generator, norms = torch.Generator().manual_seed(0), []
    for count, rate in zip((1, 3, 2, 1), (0, 0.1, 0.075, 0.05), strict=True):
        for x in torch.randn(count, 4, generator=generator):
            engine.backward(engine(x=x))
            (0.5 * plain(x=x)).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(plain.parameters(), 5).item())
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
        update = engine.step(scale=0.5)
        assert (update.grad_norm, update.learning_rate) == pytest.approx((norms[-1], rate), rel=1e-5)
    assert min(norms[1:]) < 5 < max(norms[1:])
    assert oracles.relative_error(values(engine.module) - 1, values(plain) - 1) < 1e-5


@pytest.mark.parametrize(("stage", "offload"), LAYOUTS)
def test_bfloat16_accumulates_gradients_and_keeps_master_weights_in_float32(alone, stage, offload):
    engine = engine_of(Linear(), alone, stage, offload, "bfloat16", optim="sgd", learning_rate=2**-10, max_grad_norm=0)
    for _ in range(16):
        for x in (1.0, *[2.0**-10] * 4):  # in bfloat16, 1 + 2^-10 is 1
            engine.backward(engine(x=x))
        assert engine.step().grad_norm == pytest.approx((1 + 2**-8) * 10**0.5, rel=1e-6)
    assert engine.module.weight.dtype == torch.bfloat16
    assert (values(engine.module) == 1 - 2**-6).all()  # no single update is large enough to show in bfloat16


class Branching(Affine):
    def forward(self, *, x):
        return self.weight.square().sum() + (self.bias.square().sum() if x else 0)


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_a_parameter_that_an_update_did_not_use_has_a_zero_gradient(alone, stage):
    engine, plain = (
        engine_of(Branching(), alone, stage, "none", "float32", learning_rate=0.1, max_grad_norm=0),
        Branching(),
    )
    optimizer = torch.optim.AdamW(plain.parameters(), lr=0.1, weight_decay=0)
    for used in (True, False, True):
        engine.backward(engine(x=used))
        engine.step()
        plain(x=used).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    assert oracles.relative_error(values(engine.module) - 1, values(plain) - 1) < 1e-5
