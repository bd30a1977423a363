"""Groups that were sampled ahead of a checkpoint, as JSON. Their prompts follow from their step."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rloom.records import Completion, Group, Prompt


def as_json(groups: Sequence[Group]) -> list[dict[str, Any]]:
    def written(own: Completion) -> dict[str, Any]:
        arrays = {"token_ids": own.token_ids.tolist(), "logprobs": own.sampler_logprobs.tolist()}
        return {"text": own.text, "ended": bool(own.ended), **arrays}

    return [
        {"position": int(group.position), "version": group.version, "completions": [*map(written, group.completions)]}
        for group in groups
    ]


def from_json(groups: Sequence[dict[str, Any]], prompts: Sequence[Prompt]) -> list[Group]:
    def read(own: dict[str, Any]) -> Completion:
        tokens, logprobs = np.array(own["token_ids"], np.int32), np.array(own["logprobs"], np.float32)
        return Completion(tokens, own["text"], own["ended"], logprobs)

    return [
        Group(group["position"], prompts[group["position"]], tuple(map(read, group["completions"])), group["version"])
        for group in groups
    ]
