"""The options for experiment trackers, merged exports and uploads. Credentials come from the environment."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from rloom.config.section import INCIDENTAL, Section
from rloom.errors import suggest
from rloom.tracking.client import TRACKERS

_HUB_NAME = r"\w([\w.-]{0,94}\w)?"


def is_hub_id(name: str) -> bool:
    return bool(re.fullmatch(rf"({_HUB_NAME}/)?{_HUB_NAME}", name, re.ASCII)) and not re.search(r"--|\.\.|\.git$", name)


class IntegrationSettings(Section):
    """Evaluation and output"""

    report_to: Annotated[list[str], INCIDENTAL] = []
    """Experiment trackers: any of `tensorboard`, `wandb`, `mlflow` and `comet_ml`, or `none`. Each is an extra."""
    tracker_timeout: Annotated[float, INCIDENTAL] = Field(120, gt=0, le=10**6)
    """Seconds that a tracker may take to start, to log a step, or to finish, before the job goes on without it."""
    merge_lora: Annotated[bool, INCIDENTAL] = False
    """Also write the adapter merged into its base, as a plain transformers model in `final/merged/`."""
    merge_dtype: Annotated[Literal["auto", "float32", "bfloat16"], INCIDENTAL] = "auto"
    """Precision of that model. `auto` is the run's; `float32` keeps changes that bfloat16 would round away."""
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
