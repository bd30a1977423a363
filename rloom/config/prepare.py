"""The options of a pipeline's `prepare` stage."""

from typing import Any, ClassVar

from rloom.config.inference import SplitSettings
from rloom.config.schema import CommandConfig, SourceSettings


class FunctionSettings(SourceSettings):
    """Data"""

    function: str
    """Makes the new rows from those of the data: `file.py:name` or `module:name`."""
    kwargs: dict[str, Any] = {}
    """Its other arguments."""


class PrepareConfig(CommandConfig, SplitSettings, FunctionSettings):
    """The settings of a `prepare` stage."""

    command: ClassVar[str] = "prepare"
