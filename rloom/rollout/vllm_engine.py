"""A sampler that runs vLLM in its own process, and so takes weights without any further copy.

With tensor parallelism, each worker of an engine runs the same scheduler on the same requests, as under `torchrun`.
"""

import copy
import json
import os
import tempfile
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from torch import Tensor

from rloom import installation
from rloom.data.tokenization import load_tokenizer
from rloom.errors import RunError, UserError, first_line
from rloom.records import Group, Prompt, SamplingSeed, TokenIds
from rloom.rollout.dedicated import DedicatedSampler, Receive, WeightManifest
from rloom.rollout.drafts import Rollout
from rloom.rollout.stopping import StopCriteria, StopMatcher
from rloom.rollout.tool_client import Mailbox
from rloom.rollout.vllm_setup import VllmSetup, check_adapted

_REFUSED = "vLLM refuses a request"
_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "ERROR",  # at each update it warns of every layer that has only buffers
    # Both share memory between GPUs by their numbers, and every worker knows its own as number 0.
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
}


class VllmSampler(DedicatedSampler):
    """A dedicated sampler on a vLLM engine in this process."""

    def __init__(self, setup: VllmSetup, device: torch.device) -> None:
        """Start the engine. The default process group must hold all workers of all engines."""
        self._setup, self._device = setup, device
        self._tokenizer = load_tokenizer(setup.tokenizer_places, setup.arguments["trust_remote_code"])
        self._stops = StopCriteria(self._tokenizer, setup.sampling["stop_token_ids"], setup.stop_strings)
        config = engine_config(setup)
        from vllm import LLMEngine

        with _reporting_refusals(f"vLLM cannot run {setup.arguments['model']} with these settings"):
            self._engine = LLMEngine.from_vllm_config(config, disable_log_stats=setup.arguments["disable_log_stats"])
        [self._model] = self._engine.apply_model(lambda model: model)
        self._has_adapter = bool(setup.arguments.get("enable_lora"))
        self._adapter: Any = None
        self._requests = 0
        if setup.adapter:
            self._load_adapter(*_read_adapter(*setup.adapter))
        self.finish()

    def set_manifest(self, policy: WeightManifest) -> None:
        self._manifest = policy
        if self._has_adapter:
            check_adapted(entry.name for entry in policy.entries)

    def load_weights(self, receive: Receive) -> None:
        if self._setup.sleeps:  # the KV cache stays asleep while the policy gathers its weights
            self._engine.wake_up(["weights"])
        entries = self._manifest.entries
        device = "cpu" if self._has_adapter else self._device
        arriving = receive(torch.empty(entry.shape, dtype=entry.dtype, device=device) for entry in entries)
        weights = zip((entry.name for entry in entries), arriving, strict=True)
        try:
            if self._has_adapter:
                self._load_adapter(dict(weights), self._manifest.adapter)
            else:
                self._load_model(weights)
        finally:
            deque(weights, maxlen=0)  # receive the rest, or the policy would wait for ever
        if not self._engine.reset_prefix_cache():  # which holds the states of recurrent layers too
            raise RunError("vLLM would not forget the keys and values of the old weights.")

    def generate(
        self,
        share: Sequence[tuple[int, Prompt]],
        samples: int,
        seed: SamplingSeed,
        carried: Sequence[Group] = (),
        max_tokens: int | None = None,
    ) -> Iterator[Group]:
        if self._setup.sleeps:
            self._engine.wake_up()
        limits, batch_size = (self._setup.sampling["max_tokens"], max_tokens), self._setup.arguments["max_num_seqs"]
        return self._generate_groups(
            Rollout(share, samples, seed, carried, *limits, self._tokenizer, self._mailbox(), batch_size)
        )

    def finish(self) -> list[Group]:
        if self._setup.sleeps:  # a base waits in host memory, and weights that will be sent again are dropped
            self._engine.sleep(1 if self._has_adapter else 2)
        return super().finish()

    def logprobs(self, pairs: Sequence[tuple[TokenIds, TokenIds]]) -> list[float]:
        """Return each (prompt, completion)'s log-prob, at the run's temperature and without `top_k` or `top_p`."""
        # vLLM takes no prompt of the model's full length, so the last token is asked for as the next one.
        requests = [
            (np.concatenate([prompt, completion[:-1]]), scoring_params(int(completion[-1])))
            for prompt, completion in pairs
        ]
        totals = [0.0] * len(pairs)
        # Greedy decoding is the same at any temperature, and its log-probs are those at 1.
        temperature = self._setup.sampling["temperature"] or 1.0
        # vLLM applies a temperature only to the tokens that it draws, and not to a prompt's.
        with _passing_results(self._model, "compute_logits", lambda logits: logits.float() / temperature):
            for number, result in self._run(requests):
                prompt, completion = pairs[number]
                positions = [*result.prompt_logprobs[len(prompt) :], result.outputs[0].logprobs[0]]
                tokens = zip(completion.tolist(), positions, strict=True)
                totals[number] = sum(position[token].logprob for token, position in tokens)
        return totals

    def _load_model(self, weights: Iterator[tuple[str, Tensor]]) -> None:
        loaded = []

        def record(names: set[str] | None) -> set[str] | None:
            loaded.append(names)
            return names

        # vLLM only warns of a parameter that got no value, and would keep sampling with its old one.
        with _passing_results(self._model, "load_weights", record), _reporting_refusals("vLLM cannot load the weights"):
            self._engine.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
        for head in self._model.modules() if self._device.type == "cpu" else ():
            if type(head).__name__ == "ParallelLMHead":  # it has a repacked copy, which a tied head would keep
                head.quant_method.process_weights_after_loading(head)
        [names] = loaded
        if names is not None and (left := sorted({name for name, _ in self._model.named_parameters()} - set(names))):
            raise UserError(f"vLLM found no value for {left[0]} in the policy's weights. Use `rollout.engine: native`.")

    def _load_adapter(self, weights: dict[str, Tensor], settings: dict[str, Any] | None) -> None:
        """Replace the adapter, through files: vLLM reads one only from files, and again whenever it has dropped it."""
        from vllm.lora.request import LoRARequest
        from vllm.model_executor.models.utils import StageMissingLayer

        # `all-linear` also adapts a vision tower, which text never passes through and vLLM has left out.
        absent = [f".{name}." for name, module in self._model.named_modules() if isinstance(module, StageMissingLayer)]
        weights = {name: weight for name, weight in weights.items() if not any(part in name for part in absent)}
        self._folder = tempfile.TemporaryDirectory(prefix="rloom-adapter-")
        save_file(weights, Path(self._folder.name, "adapter_model.safetensors"))
        Path(self._folder.name, "adapter_config.json").write_text(json.dumps(settings))
        number = self._adapter.lora_int_id if self._adapter else 0
        if number:
            self._engine.remove_lora(number)
        self._adapter = LoRARequest(f"policy-{number + 1}", number + 1, self._folder.name)
        with _reporting_refusals("vLLM cannot load the adapter"):
            self._engine.add_lora(self._adapter)
        if unused := _unused_lora_modules(self._model.lora_manager, number + 1):
            raise UserError(f"vLLM would leave out the adapter's {unused[0]}. Use `rollout.engine: native`.")

    def _mailbox(self) -> Mailbox | None:
        if (tools := self._setup.tools) is None or self._setup.arguments["tensor_parallel_size"] == 1:
            return Mailbox(tools) if tools else None
        from vllm.distributed import get_tp_group

        workers = get_tp_group()
        return Mailbox(tools if workers.is_first_rank else None, workers.broadcast_object)

    def _generate_groups(self, rollout: Rollout) -> Iterator[Group]:
        """Make a request of each turn. It finds its prompt and its earlier turns in vLLM's prefix cache."""
        running: dict[str, tuple[int, StopMatcher]] = {}
        while not rollout.is_complete:
            replies = rollout.replies(wait=not (running or rollout.waiting))
            numbers = [number for number, tokens in replies.items() if tokens is not None]
            numbers += [d.first + sample for d in rollout.take(len(rollout.waiting)) for sample in d.generated]
            for number in numbers:
                draft, sample = rollout.place(number)
                # vLLM's noise follows from the seed and the token's position, so a completion's stream goes on.
                seed = int(rollout.seed.generator(draft.position, sample).integers(2**63 - 1))
                token_ids = np.concatenate([draft.prompt.token_ids, draft.completions[sample].token_ids])
                with _reporting_refusals(_REFUSED):
                    params = sampling_params(self._setup, seed, max_tokens=draft.room(sample))
                running[self._submit(token_ids, params)] = number, StopMatcher(self._stops, draft.turn_so_far(sample))
            for result in self._engine.step() if running else ():
                (number, matcher), output = running[result.request_id], result.outputs[0]
                if matcher.read(output.token_ids[matcher.length :]) or result.finished:
                    if not result.finished:
                        self._engine.abort_request([result.request_id])
                    del running[result.request_id]
                    _add_turn(rollout, number, output, matcher)
            yield from rollout.finished()

    def _run(self, requests: Iterable[tuple[TokenIds, Any]]) -> Iterator[tuple[int, Any]]:
        """Submit each (prompt, `SamplingParams`), and yield each one's index and result as it finishes."""
        waiting = {self._submit(*request): number for number, request in enumerate(requests)}
        while waiting:
            yield from ((waiting.pop(result.request_id), result) for result in self._engine.step() if result.finished)

    def _submit(self, token_ids: TokenIds, params: Any) -> str:
        """Add a request, and return its id."""
        self._requests += 1
        prompt = {"prompt_token_ids": token_ids.tolist()}
        with _reporting_refusals(_REFUSED):
            self._engine.add_request(str(self._requests), prompt, params, lora_request=self._adapter)
        return str(self._requests)


def _add_turn(rollout: Rollout, number: int, output: Any, matcher: StopMatcher) -> None:
    draft, sample = rollout.place(number)
    tokens, drawn = np.array(output.token_ids[: matcher.length], np.int32), output.logprobs
    is_whole = matcher.ended or (output.finish_reason == "length" and len(tokens) == draft.room(sample))
    if not is_whole or list(drawn.token_ids) != list(output.token_ids):
        raise RunError(f"vLLM did not finish row {draft.prompt.row} with its log-probs: {output.finish_reason}.")
    rollout.add_turn(number, tokens, np.array(drawn.logprobs[: matcher.length], np.float32), matcher.ended)


def engine_config(setup: VllmSetup) -> Any:
    """Build vLLM's own config for `setup`, and have vLLM check the sampling values against it. It loads no weights."""
    vllm = _import_vllm()
    from vllm.usage.usage_lib import UsageContext

    try:
        # vLLM writes into nested arguments. The context gives the defaults of `vllm.LLM`, and not a server's.
        config = vllm.EngineArgs(**copy.deepcopy(setup.arguments)).create_engine_config(UsageContext.LLM_CLASS)
        params = sampling_params(setup, seed=0)
        params.verify(config.model_config, config.speculative_config, config.structured_outputs_config, None)
    except Exception as error:  # nothing has run yet, so an error of any class is about the settings
        raise UserError(f"vLLM cannot run {setup.arguments['model']} with these settings: {_gist(error)}") from None
    return config


def sampling_params(setup: VllmSetup, seed: int, **changes: Any) -> Any:
    """Return the `SamplingParams` of one completion."""
    logprobs = {"logprobs": 0, "flat_logprobs": True}  # of the drawn token alone
    return _params(streams=bool(setup.stop_strings), **setup.sampling | changes, seed=seed, **logprobs)


def scoring_params(next_token: int) -> Any:
    """Return the `SamplingParams` that ask for the log-probs of a prompt's tokens, and of one token after them."""
    return _params(temperature=0, max_tokens=1, prompt_logprobs=0, logprob_token_ids=[next_token])


def _params(*, streams: bool = False, **arguments: Any) -> Any:
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    # A cumulative result refers to the request's own growing lists, so it costs the same at any length.
    kind = RequestOutputKind.CUMULATIVE if streams else RequestOutputKind.FINAL_ONLY
    # Only the run's stop tokens end a completion, and not the model's EOS.
    return SamplingParams(**arguments, ignore_eos=True, detokenize=False, output_kind=kind)


@contextmanager
def _passing_results(model: Any, method: str, through: Callable[[Any], Any]) -> Iterator[None]:
    """Pass whatever this method of the model returns to vLLM `through` a function, while the context is open."""
    original = getattr(model, method)
    setattr(model, method, lambda *args, **kwargs: through(original(*args, **kwargs)))
    try:
        yield
    finally:
        delattr(model, method)


def _unused_lora_modules(manager: Any, adapter_id: int) -> list[str]:
    """List the adapter's modules that match no layer of vLLM's model. vLLM skips them without a warning."""
    adapter = manager.get_adapter(adapter_id)
    used = {id(manager._get_lora_layer_weights(adapter, name)) for name in manager.modules}
    # Of PEFT's two entries for fused experts, vLLM merges the one named `base_layer` into the other.
    return [name for name, lora in adapter.loras.items() if id(lora) not in used and not name.endswith(".base_layer")]


def _read_adapter(name: str, revision: str | None) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Read a saved adapter's weights and settings without PEFT, which vLLM's environment need not have."""
    folder = Path(name)
    if not folder.is_dir():
        folder = Path(snapshot_download(name, revision=revision, allow_patterns="adapter_*"))
    file = folder / "adapter_model.safetensors"
    weights = load_file(file) if file.exists() else torch.load(file.with_suffix(".bin"), "cpu", weights_only=True)
    return weights, json.loads((folder / "adapter_config.json").read_text())


@contextmanager
def _reporting_refusals(what: str) -> Iterator[None]:
    """Turn vLLM's refusals into errors for the user. Failures of the device, memory or peers stay as they are."""
    from vllm.exceptions import VLLMClientError

    try:
        yield
    except (VLLMClientError, ValueError, TypeError, LookupError, NotImplementedError, AssertionError) as error:
        raise UserError(f"{what}: {_gist(error)}\nChange that, or use `rollout.engine: native`.") from None


def _import_vllm() -> Any:
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    try:
        import vllm
    except ImportError as error:
        remark = f"Do that on its node, or check `rollout.runtime_env`. The import said: {first_line(error)}"
        raise installation.missing("vllm", "A rollout worker", remark) from None
    return vllm


def _gist(error: Exception) -> str:
    """Summarise an error in one line.

    Pydantic, which checks vLLM's arguments, gives the reason after a line that only counts the errors.
    """
    gist = " ".join(line.strip() for line in str(error).splitlines()[:3])[:500]
    if gist:
        return gist
    frame = traceback.extract_tb(error.__traceback__)[-1]  # a bare assertion
    return f"`{frame.line}` fails in {Path(frame.filename).name}."
