"""The options for checkpoints, recovery, experiment trackers and uploads. Credentials come from the environment."""

import re
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import Field, field_validator, model_validator

from rloom.config.section import AFFECTS_EVAL, INCIDENTAL, NO_GRADIENT, Section, StepsOrShare
from rloom.errors import suggest

_HUB_NAME = r"\w([\w.-]{0,94}\w)?"


class Tracker(NamedTuple):
    """A supported experiment tracker: its display name, the extra that installs it, and its client class."""

    title: str
    extra: str
    client: str  # `module:class`


TRACKERS = {
    "tensorboard": Tracker("TensorBoard", "tensorboard", "rloom.integrations.tensorboard:TensorBoard"),
    "wandb": Tracker("Weights & Biases", "wandb", "rloom.integrations.wandb:Wandb"),
    "mlflow": Tracker("MLflow", "mlflow", "rloom.integrations.mlflow:Mlflow"),
    "comet_ml": Tracker("Comet", "comet", "rloom.integrations.comet:Comet"),
    "trackio": Tracker("Trackio", "trackio", "rloom.integrations.trackio:Trackio"),
}


class SavingSettings(Section):
    """The options for checkpoints, early stopping and recovery from failures."""

    subject: ClassVar[str] = "Checkpoints and recovery"

    save_strategy: Annotated[Literal["steps", "epoch", "no"], INCIDENTAL] = "steps"
    """When to save checkpoints. `epoch` saves after each epoch instead of every `save_steps`. With `no`, only the final
    model is saved."""
    save_steps: Annotated[Annotated[float, Field(gt=0)] | None, StepsOrShare, INCIDENTAL] = None
    """Save a checkpoint every this many steps. A value below 1 is a share of the run."""
    save_minutes: Annotated[float, INCIDENTAL] = Field(30, ge=0)
    """Save a checkpoint after a step once this many minutes have passed since the last save; 0 turns this off."""
    save_total_limit: Annotated[int | None, INCIDENTAL] = Field(2, ge=1)
    """Keep this many of the newest checkpoints, and the best by evaluation. Null keeps all."""
    metric_for_best_model: Annotated[str | None, NO_GRADIENT, AFFECTS_EVAL] = None
    """The metric that decides which evaluation is the best, with or without the prefix `eval_`. Unset: the mean of the
    first held-out reward, or else `eval_reward`, `eval_kl`, `eval_accuracy` or `eval_loss`."""
    greater_is_better: Annotated[bool | None, NO_GRADIENT, AFFECTS_EVAL] = None
    """Whether a higher `metric_for_best_model` is better. Unset: true, except for a loss, perplexity, ECE or KL."""
    early_stopping_patience: Annotated[int | None, NO_GRADIENT] = Field(None, ge=1)
    """Stop after this many evaluations in a row that do not improve on the best. It needs `eval_steps`."""
    early_stopping_threshold: Annotated[float, NO_GRADIENT] = Field(0.0, ge=0)
    """An improvement counts for `early_stopping_patience` only if it is larger than this."""
    load_best_model_at_end: Annotated[bool | None, NO_GRADIENT] = None
    """Write the best evaluation's weights to `final/`, and not the last. Unset: on with `early_stopping_patience`."""
    resume_from_checkpoint: Annotated[str | None, INCIDENTAL] = None
    """Another run's `checkpoints/step-N`, to start from while `output_dir` has none of its own."""
    resume_with_changes: Annotated[bool, INCIDENTAL] = False
    """Resume from a checkpoint even if the model, the data or the algorithm's settings have changed."""
    max_restarts: Annotated[int, INCIDENTAL] = Field(5, ge=0)
    """Stop the job after this many worker restarts in a row without completing a new step."""
    recovery_timeout: Annotated[float, INCIDENTAL] = Field(600, ge=0)
    """Seconds to wait for a lost node's capacity to come back, before continuing with fewer workers."""
    min_workers: Annotated[int, INCIDENTAL] = Field(1, ge=1)
    """The fewest workers that the trained role may continue with after a node is lost."""
    max_skipped_steps: Annotated[int, INCIDENTAL] = Field(3, ge=1)
    """Stop after this many steps in a row whose gradient is not finite."""

    @property
    def ends_with_best(self) -> bool:
        """Whether `final/` gets the best evaluation's weights, and not the last."""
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
    def _ignore_booleans(cls, folder: Any) -> Any:
        """Treat a boolean as unset. TRL's `true` asks for a resume, which happens anyway."""
        return None if str(folder).lower() in ("true", "false") else folder


def is_hub_id(name: str) -> bool:
    return bool(re.fullmatch(rf"({_HUB_NAME}/)?{_HUB_NAME}", name, re.ASCII)) and not re.search(r"--|\.\.|\.git$", name)


class IntegrationSettings(Section):
    """The options for experiment trackers, merged exports and uploads to the Hub."""

    subject: ClassVar[str] = "Evaluation and output"

    report_to: Annotated[list[str], INCIDENTAL] = []
    """The experiment trackers to log to: any of `tensorboard`, `wandb`, `mlflow`, `comet_ml` and `trackio`, or `none`.
    Each needs its extra installed."""
    project: Annotated[str | None, INCIDENTAL] = None
    """Trackio's project. Unset: `rloom`. The other trackers read theirs from their own variables."""
    trackio_space_id: Annotated[str | None, INCIDENTAL] = None
    """A Space on the Hub for Trackio to log to. Unset: it logs to the coordinator's machine."""
    tracker_timeout: Annotated[float, INCIDENTAL] = Field(120, gt=0, le=10**6)
    """Seconds that a tracker may take to start, to log a step, or to finish, before the job continues without it."""
    merge_lora: Annotated[bool, INCIDENTAL] = False
    """Also write the adapter merged into its base, as a plain transformers model in `final/merged/`."""
    merge_dtype: Annotated[Literal["auto", "float32", "bfloat16"], INCIDENTAL] = "auto"
    """Precision of the merged model. `auto` is the run's; `float32` keeps changes that bfloat16 would round away."""
    push_to_hub: Annotated[bool, INCIDENTAL] = False
    """Upload `final/`, or with `merge_lora` the merged model, to the Hugging Face Hub."""
    hub_model_id: Annotated[str | None, INCIDENTAL] = None
    """The repository, as `name` or `owner/name`. Unset: the name of the run's folder."""
    hub_private_repo: Annotated[bool | None, INCIDENTAL] = None
    """A new repository is private unless this is false. If it is true, an existing public one is refused."""

    @field_validator("report_to", mode="before")
    @classmethod
    def _known_trackers(cls, given: Any) -> list[str]:
        names = [str(name).lower() for name in (given if isinstance(given, list | tuple) else [given])]
        names = [{"comet": "comet_ml"}.get(name, name) for name in names if name != "none"]
        if unknown := [name for name in names if name not in TRACKERS]:
            raise ValueError(f"The trackers are {', '.join(TRACKERS)}.{suggest(unknown[0], TRACKERS)}")
        return list(dict.fromkeys(names))

    @field_validator("hub_model_id")
    @classmethod
    def _a_repository(cls, name: str | None) -> str | None:
        if name is not None and not is_hub_id(name):
            raise ValueError("Give `name` or `owner/name`, in letters, digits, `-`, `_` and `.`.")
        return name
