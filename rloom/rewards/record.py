"""What `rloom reward` saves beside a model's weights, so that every later job feeds it as it was trained."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from transformers.utils import cached_file

from rloom.config.schema import Quantization
from rloom.data.json_files import read_json
from rloom.errors import UserError
from rloom.models.spec import ModelSpec

FILE_NAME = "reward_model.json"
FORMAT_VERSION = 1

Style = Literal["chat", "concat", "pair"]


class _Stored(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class InputFormat(_Stored):
    style: Style
    max_length: int = Field(ge=1)
    truncation_side: Literal["left"] = "left"
    # Which texts are closed with EOS. A head that was trained to read it needs it after a cut-off completion too.
    eos: Literal["never", "if_ended", "always"] = "never"
    separator: str = ""
    transcripts: bool = False  # other prompts are written as Human/Assistant transcripts
    last_turn_only: bool = False
    chat_template: str | None = None  # None: the tokenizer's
    chat_template_kwargs: dict[str, Any] = {}


class ScoreSpread(_Stored):
    mean: float
    std: float = Field(ge=0)
    responses: int
    measured_on: Literal["held_out", "train"]


class RewardRecord(_Stored):
    format_version: int = FORMAT_VERSION
    input: InputFormat
    quantization: Quantization | None = None  # of the base under an adapter
    scores: ScoreSpread | None = None

    def save(self, folder: Path) -> None:
        (folder / FILE_NAME).write_text(self.model_dump_json(indent=2) + "\n", encoding="utf-8")


def read_record(model: ModelSpec) -> RewardRecord | None:
    """None for a model that rloom did not train."""
    revision = model.adapter_revision if model.adapter else model.base_revision
    file = cached_file(
        model.name,
        FILE_NAME,
        revision=revision,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,  # offline, a file that is not in the cache counts as absent
    )
    if file is None:
        return None
    values = read_json(Path(file))
    if isinstance(version := values.get("format_version"), int) and version > FORMAT_VERSION:
        raise UserError(
            f"{file} has format version {version}, and this rloom reads up to {FORMAT_VERSION}. Upgrade it."
        )
    try:
        return RewardRecord.model_validate(values)
    except ValidationError as error:
        detail = error.errors()[0]
        raise UserError(f"{file} is damaged at `{'.'.join(map(str, detail['loc']))}`: {detail['msg']}.") from None
