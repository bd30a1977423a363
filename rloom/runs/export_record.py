"""What a run records for `rloom export`: all that a saved model has beside its weights, and that its data decided."""

from typing import TYPE_CHECKING, Any, Self

from pydantic import BaseModel

from rloom.rewards.formatting import RewardRecord
from rloom.runs.folder import RunFolder
from rloom.runs.logs import PROGRESS

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

FILE = f"{PROGRESS}/export.json"
_TOKENIZER_SETTINGS = ("chat_template", "eos_token", "pad_token")


class ExportRecord(BaseModel):
    """The contents of `progress/export.json`."""

    format_version: int = 1
    tokenizer: dict[str, Any]  # the attributes that a run may have changed
    stop_ids: tuple[int, ...] = ()
    pad_id: int | None = None
    reward: RewardRecord | None = None

    @classmethod
    def of(cls, tokenizer: "PreTrainedTokenizerBase", **fields: Any) -> Self:
        return cls(tokenizer={name: getattr(tokenizer, name) for name in _TOKENIZER_SETTINGS}, **fields)

    def save(self, folder: RunFolder[Any]) -> None:
        folder.write_json(FILE, self.model_dump())
