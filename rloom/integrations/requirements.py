"""What a config needs of the installation and of the user's accounts, checked before any work."""

import logging
import re
import sys
from pathlib import Path

from rloom.config.loading import as_written
from rloom.config.outputs import TRACKERS
from rloom.config.schema import CommandConfig, TrainingConfig
from rloom.config.scoring import RATE_LIMIT_SECONDS, RewardFactory, service_of
from rloom.installation import check_not_shadowed, require

log = logging.getLogger(__name__)

_CHECKS_ANSWERS = re.compile(
    r"rloom\.rewards\.math:math_reward"
    r"|trl\.rewards[\w.]*:(\w*accuracy_reward|get_cosine_scaled_reward|_CosineScaledReward)"
)


def check_requirements(config: CommandConfig) -> None:
    """Raise a `UserError` if a package is shadowed, or an extra or a Hub token that the config needs is missing."""
    check_not_shadowed([str(Path.cwd()), *sys.path])  # as Ray's workers will search
    if getattr(config, "quantization", None):
        require("quantization", "Quantisation")
    rollout = getattr(config, "rollout", None)
    if getattr(rollout, "engine", None) == "vllm" and not getattr(rollout, "runtime_env", None):
        remark = "That replaces torch. To keep it, set `rollout.runtime_env` to another environment (docs/clusters.md)."
        require("vllm", "`rollout.engine: vllm`", remark)
    for entry in (entry for key, entries in config if key.endswith("reward_funcs") for entry in entries):
        name = entry.name if isinstance(entry, RewardFactory) else as_written(entry)
        if isinstance(name, str) and _CHECKS_ANSWERS.fullmatch(name):
            require("math", f"The reward {name}")
        if (service := service_of(entry)) and getattr(config, "reward_timeout", 0) <= RATE_LIMIT_SECONDS:
            log.warning(
                "`reward_timeout` is too short to wait out a rate limit of %s, which takes a minute.", service.url
            )
    if isinstance(config, TrainingConfig):
        for name in config.report_to:
            require(TRACKERS[name].extra, f"`report_to: {name}`")
        if config.push_to_hub:
            from rloom.integrations.hub import check_credentials

            check_credentials()
