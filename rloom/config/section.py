"""What every group of options is made of."""

from pydantic import AfterValidator, BaseModel, ConfigDict

# Marks a key that says where or how fast a job runs, and not what comes of it. A run may go on with another value.
INCIDENTAL = "incidental"


def _steps_or_share(every: float | str | None) -> float | str | None:
    if isinstance(every, float) and every > 1 and every % 1:
        raise ValueError("Give a whole number of steps, or a share below 1.")
    return every


StepsOrShare = AfterValidator(_steps_or_share)


class Section(BaseModel):
    model_config = ConfigDict(
        defer_build=True,  # a command needs one schema, and must answer a mistake quickly
        extra="forbid",
        frozen=True,
        use_attribute_docstrings=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
    )
