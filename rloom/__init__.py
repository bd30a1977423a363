"""The rloom library. Nothing in here imports Ray, and TRL's trainers and configs load only when they are asked for."""

from typing import Any

__version__ = "0.1.0.dev0"

_LAZY = {
    **{f"{name}Config": "jobs.trainers.configs" for name in ("GRPO", "RLOO", "Distillation", "SFT", "Reward", "DPO")},
    **{f"{name}Trainer": "jobs.trainers.rl" for name in ("GRPO", "RLOO", "Distillation")},
    **{f"{name}Trainer": "jobs.trainers.supervised" for name in ("SFT", "Reward", "DPO")},
    # TRL's own, which scripts import in the same line.
    **dict.fromkeys(
        ("ModelConfig", "ScriptArguments", "TrlParser", "get_peft_config", "get_quantization_config"), "trl"
    ),
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"rloom has no `{name}`. It has {', '.join(_LAZY)}.")
    import importlib
    import sys

    from rloom.installation import check_not_shadowed

    check_not_shadowed(sys.path)
    return getattr(importlib.import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *_LAZY])
