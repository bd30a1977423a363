"""The output layer's Triton kernels: their numbers in Triton's interpreter, and their compilation for an H100."""

import itertools
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

from rloom import fast_paths
from rloom.models import head
from tests import oracles

CPU = torch.device("cpu")


def assert_equals_a_whole_softmax(device):
    """Several chunks of several blocks, some kept and some computed again, against double precision."""
    rules = head.LogitRule(0.7), head.LogitRule(1.3, 0.5, 3.0, True), head.LogitRule(0.6, entropy_gradient=True)
    for rule, dtype in itertools.product(rules, (torch.float32, torch.bfloat16)):
        assert head.kernel_obstacle(device, dtype, rule.cap is not None) is None
        torch.manual_seed(0)
        layer = torch.nn.Linear(8, 9001, bias=rule.entropy_gradient, device=device, dtype=dtype)
        if layer.bias is not None:
            layer.bias.data[:2100] = -torch.inf
            layer.bias.data -= 100 * (rule.cap is None)  # as GPT-2's logits are
        hidden = (5 * torch.randn(3, 8)).to(device, dtype).requires_grad_()
        targets, upstream = torch.tensor([4223, 4224, 9000], device=device), torch.randn(2, 3, device=device)
        with mock.patch.multiple(head, LOGITS_PER_CHUNK=3 * 4224, _CPU_SHARE=1):
            actual = torch.stack(head.ChunkedHead(layer, rule)(hidden, targets, entropy=True))
            inputs = hidden, *layer.parameters()
            ours = torch.autograd.grad((actual * upstream).sum(), inputs)

        exact = [x.detach().double().requires_grad_() for x in inputs]
        logits = rule.scale * torch.nn.functional.linear(*exact)
        logits = (logits if rule.cap is None else rule.cap * (logits / rule.cap).tanh()) / rule.temperature
        whole = torch.distributions.Categorical(logits=logits.clamp(min=-1e4))
        expected = torch.stack([whole.log_prob(targets), whole.entropy()])
        torch.testing.assert_close(actual, expected.float(), atol=3e-5, rtol=0)
        theirs = torch.autograd.grad((expected * upstream)[: 1 + rule.entropy_gradient].sum(), exact)
        for gradient, true in zip(ours, theirs, strict=True):
            assert oracles.relative_error(gradient.double(), true) < (3e-5 if dtype == torch.float32 else 0.01)


def test_the_interpreted_kernels_pass_their_trial_and_equal_a_whole_softmax():
    pytest.importorskip("triton")
    # Triton chooses its interpreter as it is imported.
    subprocess.run(
        [sys.executable, "-m", __name__], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True, timeout=300
    )


@pytest.mark.parametrize(("name", "capped"), list(itertools.product(["accumulate", "gradient"], [False, True])))
def test_the_kernels_compile_for_an_h100(name, capped, tmp_path, monkeypatch):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from rloom.models import head_kernels

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernel, constants = getattr(head_kernels, name), {"CAPPED": capped, "BLOCK": head_kernels.BLOCK}
    types = {
        "targets": "*i64",
        "gradients": "*bf16",
        "start": "i32",
        "columns": "i32",
        "inner": "fp32",
        "outer": "fp32",
    }
    signature = {key: "constexpr" if key in constants else types.get(key, "*fp32") for key in kernel.arg_names}
    aligned = [at for at, (key, kind) in enumerate(signature.items()) if "*" in kind or key == "columns"]
    source = triton.compiler.ASTSource(
        kernel, signature, constants, {(at,): [["tt.divisibility", 16]] for at in aligned}
    )
    compiled = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": head_kernels.WARPS})
    assert compiled.asm["cubin"]
    assert "ld.global.v4" in compiled.asm["ptx"]  # it reads four logits at a time


@pytest.mark.parametrize("fault", ["wrong", "missing"])
def test_kernels_that_are_wrong_or_missing_fail_their_trial(fault, monkeypatch, caplog):
    class Wrong(head.RunningSoftmax):
        def gradient(self, *arguments):
            return 1.001 * super().gradient(*arguments)

    if fault == "wrong":
        monkeypatch.setattr(head, "_FusedSoftmax", Wrong)
    monkeypatch.setitem(sys.modules, "rloom.models.head_kernels", None)
    monkeypatch.delattr("rloom.models.head_kernels", raising=False)
    reason = head._kernel_fault.__wrapped__(CPU, torch.bfloat16, False)
    assert ("differ" if fault == "wrong" else "head_kernels") in reason
    assert "failed their trial" in caplog.text


def test_disabled_kernels_are_not_tried(monkeypatch):
    monkeypatch.setattr(fast_paths, "_disabled", {"head_kernels"})
    assert "disabled_fast_paths" in head.kernel_obstacle(torch.device("cuda"), torch.bfloat16, False)


if __name__ == "__main__":
    head.kernel_obstacle = head._kernel_fault
    assert_equals_a_whole_softmax(CPU)
