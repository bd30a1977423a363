"""A config as others may see it, in a tracker or on a model card."""

import re
from collections.abc import Mapping
from typing import Any

from rloom.config.loading import as_written, roles_of
from rloom.config.schema import CommandConfig
from rloom.config.services import SECRET_WORDS, without_secrets

_SECRET_NAME = re.compile(SECRET_WORDS, re.IGNORECASE)


def public_settings(config: CommandConfig) -> dict[str, Any]:
    """By dotted key. No key of rloom's takes a secret, but the mappings that it hands on to others may hold one."""
    flat: dict[str, Any] = {}
    for key, value in as_written(config.model_dump()).items():
        is_role = key in roles_of(type(config))
        flat |= {f"{key}.{name}": own for name, own in value.items()} if is_role else {key: value}
    return {key: _masked(value) for key, value in flat.items() if not key.endswith("runtime_env")}


def _masked(value: Any, is_secret: bool = False) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _masked(own, is_secret or bool(_SECRET_NAME.search(str(key)))) for key, own in value.items()}
    if isinstance(value, list | tuple):
        return [_masked(item, is_secret) for item in value]
    if isinstance(value, int | float | None):
        return value
    if not isinstance(value, str):  # an object that was passed from Python, whose text may show anything
        return type(value).__name__
    return "..." if is_secret else without_secrets(value).encode(errors="backslashreplace").decode()
