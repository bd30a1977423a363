"""Writing a trained model as plain transformers or PEFT files."""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers.utils import CHAT_TEMPLATE_DIR

from rloom.engine.zero import full_copy
from rloom.models.adapter_names import renamed_tensors
from rloom.models.conversions import converting_by_full_shapes
from rloom.models.embeddings import OUTPUT_LAYER
from rloom.models.loading import TRAINED_ADAPTER, without_peft_wrapper
from rloom.models.multimodal import PROCESSOR_FILES, is_wrapper
from rloom.models.spec import ModelSpec


def export(model: Any, origin: ModelSpec, folder: Path, writes: bool, stop_ids: Sequence[int] = ()) -> None:
    """Save the model or its adapter in `folder`.

    All ranks must call this, since sharded weights have to be gathered; one of them `writes`.

    `save_pretrained` is never left to read the weights itself: at stage 3 it would write empty tensors.
    """
    is_adapter = hasattr(model, "peft_config")
    copies: dict[int, Tensor | None] = {}
    weights = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if parameter.requires_grad or not is_adapter:
            if id(parameter) not in copies:  # tied weights stay one tensor
                copies[id(parameter)] = full_copy(parameter, writes)
            weights[name] = copies[id(parameter)]
    if not writes:
        return
    pretrained = without_peft_wrapper(model)
    if writes_text := pretrained.can_generate():
        prepare_generation_config(pretrained.generation_config, stop_ids)
    if is_adapter:
        model.save_pretrained(
            str(folder), state_dict=weights, selected_adapters=[TRAINED_ADAPTER], save_embedding_layers=False
        )
        if origin.adapter_alters_base:
            initial = renamed_tensors(pretrained, origin.adapter_weights()).items()
            _complete_adapter(folder, {n: t for n, t in initial if writes_text or not OUTPUT_LAYER.search(n)})
        if writes_text:  # PEFT saves none, and the base's may lack the token that the adapter has learned to end with
            pretrained.generation_config.save_pretrained(folder)
    else:
        with converting_by_full_shapes():
            model.save_pretrained(folder, state_dict=model.state_dict() | weights)
    for name in PROCESSOR_FILES if is_wrapper(pretrained.config) else ():  # so that it can still be given images
        if file := origin.file(name, of_base=True):
            shutil.copyfile(file, folder / name)


def copy_model_files(source: Path, folder: Path, skips: Callable[[str], bool] = lambda _: False) -> None:
    """Copy the files of a saved model, with its named chat templates, but no hidden file or other folder."""
    for file in (*source.iterdir(), *source.glob(f"{CHAT_TEMPLATE_DIR}/*")):
        name = file.relative_to(source).as_posix()
        if file.is_file() and not name.startswith(".") and not skips(name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, folder / name)


def prepare_generation_config(config: Any, stop_ids: Sequence[int]) -> None:
    """Add `stop_ids` to the config's EOS ids, and make it valid for saving."""
    declared = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    if added := [token_id for token_id in stop_ids if token_id not in declared]:
        config.eos_token_id = [token_id for token_id in declared if token_id is not None] + added
    try:
        config.validate(strict=True)
    except ValueError:
        # Many published models set a temperature without `do_sample`, which transformers loads but will not save.
        config.do_sample = True


def _complete_adapter(folder: Path, initial: dict[str, Tensor]) -> None:
    """Add the tensors that the initial adapter brought and training left frozen, such as its own embeddings."""
    file = folder / "adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in (initial | load_file(file)).items()}
    save_file(tensors, file, metadata={"format": "pt"})
