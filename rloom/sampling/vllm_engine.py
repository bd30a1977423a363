"""A dedicated sampler that runs vLLM in its own process, and so takes weights without any further copy.

With tensor parallelism, each worker of an engine runs the same scheduler on the same requests, as under `torchrun`.
"""

import json
import os
import tempfile
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

from rloom.errors import RunError, UserError, first_line
from rloom.installation import extras
from rloom.records import Completion, Group, Prompt
from rloom.sampling.dedicated import DedicatedSampler, Manifest, Receive
from rloom.sampling.stream import Stream
from rloom.sampling.vllm_setup import VllmSetup, check_adapted
from rloom.text.codec import decode_completion
from rloom.text.tokenizers import load_tokenizer

_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "ERROR",  # at each update it warns of every layer that has only buffers
    # Both share memory between GPUs by their numbers, and every worker knows its own as number 0.
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
}


class VllmSampler(DedicatedSampler):
    def __init__(self, setup: VllmSetup, device: torch.device) -> None:
        """The default process group must hold all workers of all engines."""
        self._setup, self._device = setup, device
        self._tokenizer = load_tokenizer(setup.tokenizer_places, setup.arguments["trust_remote_code"])
        self._vllm = _import_vllm()
        try:
            self._llm = self._vllm.LLM(**setup.arguments)
        except (ValueError, TypeError, NotImplementedError) as error:
            raise UserError(f"vLLM cannot run {setup.arguments['model']} with these settings: {_gist(error)}") from None
        self._has_adapter = bool(setup.arguments.get("enable_lora"))
        self._adapter: Any = None
        self._requests = 0
        self.finish()

    def follow(self, policy: Manifest) -> None:
        self._manifest = policy
        if self._has_adapter:
            check_adapted(entry.name for entry in policy.entries)

    def load_weights(self, receive: Receive) -> None:
        if self._setup.sleeps:  # the cache stays away while the policy gathers
            self._llm.wake_up(["weights"])
        entries = self._manifest.entries
        device = "cpu" if self._has_adapter else self._device
        arriving = receive(torch.empty(entry.shape, dtype=entry.dtype, device=device) for entry in entries)
        weights = zip((entry.name for entry in entries), arriving, strict=True)
        try:
            self._load_adapter(dict(weights)) if self._has_adapter else self._load_model(weights)
        finally:
            deque(weights, maxlen=0)  # or the policy would wait for ever
        if not self._llm.reset_prefix_cache():
            raise RunError("vLLM would not forget the keys and values of the old weights.")

    def finishing(self, share: Sequence[tuple[int, Prompt]], samples: int, stream: Stream) -> Iterator[Group]:
        if self._setup.sleeps:
            self._llm.wake_up()
        return self._decoded(share, samples, stream)

    def finish(self) -> None:
        super().finish()
        if self._setup.sleeps:  # a base waits in host memory, and weights that will be sent again are dropped
            self._llm.sleep(1 if self._has_adapter else 2)

    def _load_model(self, weights: Iterator[tuple[str, Tensor]]) -> None:
        [model] = self._llm.apply_model(lambda model: model)
        own_loader, loaded = model.load_weights, []

        def recording(*arguments: Any) -> Any:
            loaded.append(own_loader(*arguments))
            return loaded[-1]

        # vLLM only warns of a parameter that got no value, and would go on sampling with its old one.
        with mock.patch.object(model, "load_weights", recording):
            self._llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
        for head in model.modules() if self._device.type == "cpu" else ():
            if type(head).__name__ == "ParallelLMHead":  # it has a repacked copy, which a tied head would keep
                head.quant_method.process_weights_after_loading(head)
        [names] = loaded
        if names is not None and (left := sorted({name for name, _ in model.named_parameters()} - set(names))):
            raise UserError(f"vLLM found no value for {left[0]} in the policy's weights. Use `rollout.engine: native`.")

    def _load_adapter(self, weights: dict[str, Tensor]) -> None:
        """vLLM reads an adapter only from files, and again whenever it has dropped it."""
        from vllm.lora.request import LoRARequest

        number = self._adapter.lora_int_id if self._adapter else 0
        if number:
            self._llm.llm_engine.remove_lora(number)
        self._folder = tempfile.TemporaryDirectory(prefix="rloom-adapter-")
        save_file(weights, Path(self._folder.name, "adapter_model.safetensors"))
        Path(self._folder.name, "adapter_config.json").write_text(json.dumps(self._manifest.adapter))
        self._adapter = LoRARequest(f"policy-{number + 1}", number + 1, self._folder.name)
        try:
            self._llm.llm_engine.add_lora(self._adapter)
        except ValueError as error:
            raise UserError(f"vLLM cannot load the adapter: {_gist(error)} Use `rollout.engine: native`.") from None

    def _decoded(self, share: Sequence[tuple[int, Prompt]], samples: int, stream: Stream) -> Iterator[Group]:
        engine, prompts = self._llm.llm_engine, dict(share)
        waiting: dict[str, tuple[int, int]] = {}
        for position, prompt in sorted(share, key=lambda entry: -len(entry[1].token_ids)):
            for sample in range(samples):  # one after another, so that they find their prompt in the cache
                self._requests += 1
                waiting[str(self._requests)] = position, sample
                settings = self._sampling(seed=int(stream.generator(position, sample).integers(2**63 - 1)))
                tokens = {"prompt_token_ids": prompt.token_ids.tolist()}
                engine.add_request(str(self._requests), tokens, settings, lora_request=self._adapter)
        ended: dict[int, dict[int, Completion]] = {position: {} for position in prompts}
        while waiting:
            for request in engine.step():
                position, sample = waiting.pop(request.request_id)
                ended[position][sample] = self._completion(prompts[position], request.outputs[0])
                if len(own := ended[position]) == samples:
                    yield Group(position, prompts[position], tuple(own[number] for number in range(samples)))

    def _sampling(self, seed: int) -> Any:
        from vllm.sampling_params import RequestOutputKind

        return self._vllm.SamplingParams(
            **self._setup.sampling,
            seed=seed,
            logprobs=0,  # those of the drawn token alone
            flat_logprobs=True,
            ignore_eos=True,  # only the run's stop tokens end a completion
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )

    def _completion(self, prompt: Prompt, output: Any) -> Completion:
        tokens, drawn = np.array(output.token_ids, np.int32), output.logprobs
        if output.finish_reason not in ("stop", "length") or list(drawn.token_ids) != list(output.token_ids):
            raise RunError(f"vLLM did not finish row {prompt.row} with its log-probs: {output.finish_reason}.")
        logprobs = np.array(drawn.logprobs, np.float32)
        if not np.isfinite(logprobs).all():
            raise RunError(f"The policy's logits are not finite on row {prompt.row}. Lower `learning_rate`.")
        ended = int(tokens[-1]) in self._setup.sampling["stop_token_ids"]
        return Completion(tokens, decode_completion(self._tokenizer, prompt, tokens), ended, logprobs)


def _import_vllm() -> Any:
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    try:
        import vllm
    except ImportError as error:
        remark = f"Do that on its node, or check `rollout.runtime_env`. The import said: {first_line(error)}"
        raise extras.missing("vllm", "A rollout worker", remark) from None
    return vllm


def _gist(error: Exception) -> str:
    """Pydantic, which checks vLLM's arguments, gives the reason after a line that only counts the errors."""
    return " ".join(line.strip() for line in str(error).splitlines()[:3])[:500]
