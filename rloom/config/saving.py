"""The options for checkpoints, and for recovering from failures."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from rloom.config.section import INCIDENTAL, Section, StepsOrShare


class SavingSettings(Section):
    """Checkpoints and recovery"""

    save_strategy: Annotated[Literal["steps", "epoch", "no"], INCIDENTAL] = "steps"
    """`epoch` saves after each epoch in place of `save_steps`. With `no`, nothing is saved but the final model."""
    save_steps: Annotated[Annotated[float, Field(gt=0)] | None, StepsOrShare, INCIDENTAL] = None
    """Save every so many steps, or at this share of the run if below 1."""
    save_minutes: Annotated[float, INCIDENTAL] = Field(30, ge=0)
    """Save after the step that ends this long after the last save; 0 is never."""
    save_total_limit: Annotated[int | None, INCIDENTAL] = Field(2, ge=1)
    """Keep this many of the newest checkpoints, and the best by evaluation. Null keeps all."""
    resume_from_checkpoint: Annotated[str | None, INCIDENTAL] = None
    """Another run's `checkpoints/step-N`, to start from while `output_dir` has none of its own."""
    resume_with_changes: Annotated[bool, INCIDENTAL] = False
    """Go on from a checkpoint although the model, the data or the algorithm's settings differ."""
    max_restarts: Annotated[int, INCIDENTAL] = Field(5, ge=0)
    """Give up after this many restarts of workers that get the run no further."""
    recovery_timeout: Annotated[float, INCIDENTAL] = Field(600, ge=0)
    """Seconds to wait for a lost node's capacity, before going on with fewer workers."""
    min_workers: Annotated[int, INCIDENTAL] = Field(1, ge=1)
    """The fewest workers that the trained role goes on with."""
    max_skipped_steps: Annotated[int, INCIDENTAL] = Field(3, ge=1)
    """Stop after this many steps in a row whose gradient is not finite."""

    @field_validator("save_strategy", mode="before")
    @classmethod
    def _bare_no(cls, strategy: Any) -> Any:
        return "no" if strategy is False else strategy  # as YAML reads it

    @field_validator("resume_from_checkpoint", mode="before")
    @classmethod
    def _a_folder_or_the_usual(cls, folder: Any) -> Any:
        """TRL's `true` asks for what happens anyway."""
        return None if str(folder).lower() in ("true", "false") else folder
