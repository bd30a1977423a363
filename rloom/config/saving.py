"""The options for checkpoints, and for recovering from failures."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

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
    metric_for_best_model: str | None = None
    """The figure that says which evaluation is the best, with or without `eval_`.
    Unset: the first judge's mean, or else `eval_reward`, `eval_accuracy` or `eval_loss`."""
    greater_is_better: bool | None = None
    """Of that figure. Unset: true, except for a loss, perplexity, ECE or KL."""
    early_stopping_patience: int | None = Field(None, ge=1)
    """Stop after this many evaluations in a row without a gain on the best. It needs `eval_steps`."""
    early_stopping_threshold: float = Field(0.0, ge=0)
    """A gain counts for `early_stopping_patience` only if it is larger than this."""
    load_best_model_at_end: bool | None = None
    """Write the best evaluation's weights to `final/`, and not the last. Unset: on with `early_stopping_patience`."""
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

    @property
    def ends_with_best(self) -> bool:
        asked = self.load_best_model_at_end
        return self.early_stopping_patience is not None if asked is None else asked

    @model_validator(mode="after")
    def _can_find_the_best(self) -> Self:
        key = "early_stopping_patience" if self.early_stopping_patience else "load_best_model_at_end"
        if getattr(self, key) and not getattr(self, "eval_steps", None):
            raise ValueError(f"`{key}` compares evaluations during the run. Set `eval_steps`, such as 0.1 or `epoch`.")
        if self.ends_with_best and self.save_strategy == "no":
            raise ValueError(
                f"`{key}` takes the best weights from a checkpoint, and `save_strategy` is no. "
                "Set `save_strategy: steps`, or `load_best_model_at_end: false`."
            )
        if self.early_stopping_threshold and not self.early_stopping_patience:
            raise ValueError("`early_stopping_threshold` needs `early_stopping_patience`. Set that, or remove the key.")
        return self

    @field_validator("save_strategy", mode="before")
    @classmethod
    def _bare_no(cls, strategy: Any) -> Any:
        return "no" if strategy is False else strategy  # as YAML reads it

    @field_validator("resume_from_checkpoint", mode="before")
    @classmethod
    def _a_folder_or_the_usual(cls, folder: Any) -> Any:
        """TRL's `true` asks for what happens anyway."""
        return None if str(folder).lower() in ("true", "false") else folder
