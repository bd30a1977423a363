"""Keeping libraries from importing a package only because it is installed."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

TRACKER_MODULES = ("comet_ml", "mlflow", "wandb")


@contextmanager
def hidden(*names: str) -> Iterator[None]:
    modules: dict[str, Any] = sys.modules
    imported = {name: modules[name] for name in names if name in modules}
    modules.update(dict.fromkeys(names))  # None makes an import fail
    try:
        yield
    finally:
        for name in names:
            modules.pop(name, None)
        modules.update(imported)


def kept_out(*names: str) -> AbstractContextManager[None]:
    """Those that something has imported already stay as they are."""
    return hidden(*(name for name in names if name not in sys.modules))


def without_trackers() -> AbstractContextManager[None]:
    """For importing DeepSpeed and TRL's helpers, which would load these clients into every worker.

    That slows each start, and Comet's patches torch and sets up its own error reporting.
    """
    return kept_out(*TRACKER_MODULES)
