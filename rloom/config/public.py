"""A config as others may see it, in a tracker or on a model card."""

from collections.abc import Mapping
from typing import Any

from rloom.config.loading import as_written, roles_of
from rloom.config.schema import CommandConfig
from rloom.config.services import may_be_secret, without_secrets


def public_settings(config: CommandConfig) -> dict[str, Any]:
    """By dotted key. No key of rloom's takes a secret, but the mappings that it hands on to others may hold one."""
    flat: dict[str, Any] = {}
    for key, value in as_written(config.model_dump()).items():
        is_role = key in roles_of(type(config))
        flat |= {f"{key}.{name}": own for name, own in value.items()} if is_role else {key: value}
    return {key: _masked(value) for key, value in flat.items() if not key.endswith("runtime_env")}


def _masked(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): "..." if may_be_secret(str(key), own) else _masked(own) for key, own in value.items()}
    if isinstance(value, list | tuple):
        return [_masked(item) for item in value]
    if isinstance(value, int | float | None):
        return value
    if not isinstance(value, str):  # an object that was passed from Python, whose text may show anything
        return type(value).__name__
    return without_secrets(value).encode(errors="backslashreplace").decode()
