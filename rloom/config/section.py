"""What every group of options is made of."""

from pydantic import BaseModel, ConfigDict

# Marks a key that says where or how fast a job runs, and not what comes of it. A run may go on with another value.
INCIDENTAL = "incidental"


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )
