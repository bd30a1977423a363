"""The options of `rloom grpo`, which is the RL job with the keys and the defaults of TRL's GRPOConfig."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from rloom.config.rloo import RlooConfig
from rloom.config.section import AFFECTS_EVAL, INCIDENTAL, NO_GRADIENT, Section

_CISPO_CAP = 5.0
_CLIPPED_LOSSES = ("dapo", "grpo", "dr_grpo")
_OTHER_LOSSES = {
    "rloo": "Run `rloom rloo` for that.",
    "luspo": "The nearest is `loss_type: dr_grpo` with `importance_sampling_level: sequence`.",
    "vespo": "The nearest is `loss_type: cispo`, or write it as a `loss_func`.",
}


def _scaling(value: Any) -> Any:
    """Read TRL's older `true` and `false`."""
    return {"true": "group", "false": "none"}.get(str(value).lower(), value)


class GrpoSettings(Section):
    """The options of the GRPO family of objectives: the advantage, the token's loss, its weight, KL and entropy."""

    subject: ClassVar[str] = "GRPO"

    loss_type: str = "dapo"
    """The loss, and what its sum is divided by: `dapo`, `grpo`, `dr_grpo`, `cispo` or `sapo`."""
    scale_rewards: Annotated[Literal["group", "batch", "none"], BeforeValidator(_scaling)] = "group"
    """Divide the advantages by the standard deviation of the group's rewards or of the step's, or by nothing."""
    multi_objective_aggregation: Literal["sum_then_normalize", "normalize_then_sum"] = "sum_then_normalize"
    """Whether each reward is standardised in its group before the weighted sum."""
    importance_sampling_level: Literal["token", "sequence"] = "token"
    """Whether each token has its own probability ratio, or all have their geometric mean, as in GSPO."""
    epsilon_high: float | None = Field(None, gt=0)
    """The probability ratio is clipped above at 1 + epsilon_high. Unset: epsilon. For `cispo` it is the cap itself, and
    5 if unset."""
    delta: float | None = Field(None, gt=1)
    """A cap on the ratio that also holds where the advantage is negative."""
    sapo_temperature_pos: float = Field(1.0, gt=0)
    """SAPO's temperature where the advantage is positive."""
    sapo_temperature_neg: float = Field(1.05, gt=0)
    """SAPO's temperature elsewhere."""
    beta: float = Field(0.0, ge=0)
    """Weight of the KL term in the loss. At 0 there is no reference model."""
    use_bias_correction_kl: bool = True
    """Multiply each token's KL estimate by its probability ratio, which makes its gradient unbiased."""
    entropy_coef: float = 0.0
    """Weight of the bonus for the mean entropy of the completions' tokens."""
    router_aux_loss_coef: float | None = Field(None, ge=0)
    """Weight of the load-balancing loss of a mixture of experts. Unset: the one in the model's config."""
    vllm_importance_sampling_correction: bool = True
    """With stale samples, partial rollouts or vLLM, weight the loss by the policy's probability over the sampler's."""
    vllm_importance_sampling_mode: Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"] = (
        "token_truncate"
    )
    """Whether that ratio is a token's or a whole completion's, and whether one beyond its limits is cut or made 0."""
    vllm_importance_sampling_clip_min: float | None = Field(None, gt=0, le=1)
    """The lower limit of that ratio. The upper one is `importance_cap`."""
    advantage_func: str | Callable[..., Any] | None = None
    """Your own function from a group's rewards to its advantages, as `file.py:name` or `module:name`."""
    loss_func: str | Callable[..., Any] | None = None
    """Your own function from per-token values to each token's loss. `loss_type` still chooses the divisor."""
    skip_flat_groups: Annotated[bool, INCIDENTAL] = True
    """Leave completions whose advantage is 0 out of the training pass, where that changes no gradient."""

    @property
    def cispo_cap(self) -> float:
        return self.epsilon_high or _CISPO_CAP

    @property
    def is_proportional_to_advantages(self) -> bool:
        """Whether scaling the advantages scales the whole gradient, so that an advantage of 0 gives none."""
        return not (self.beta or self.entropy_coef or self.router_aux_loss_coef or self.loss_func)

    @model_validator(mode="after")
    def _the_loss_reads_its_keys(self) -> Self:
        loss = self.loss_type
        if loss in _OTHER_LOSSES:
            raise ValueError(f"`rloom grpo` has no `loss_type: {loss}`. {_OTHER_LOSSES[loss]}")
        if loss == "cispo" and self.cispo_cap < 1:
            raise ValueError(
                f"For `cispo`, `epsilon_high` caps the ratio itself, so {self.epsilon_high} would cut every token's. "
                f"Set {1 + self.cispo_cap:g}, or leave it out for {_CISPO_CAP:g}."
            )
        readers = {"delta": _CLIPPED_LOSSES, "epsilon": _CLIPPED_LOSSES, "epsilon_high": (*_CLIPPED_LOSSES, "cispo")}
        readers |= dict.fromkeys(("sapo_temperature_pos", "sapo_temperature_neg"), ("sapo",))
        for key, losses in readers.items() if loss in (*_CLIPPED_LOSSES, "cispo", "sapo") else ():
            if loss not in losses and not self.loss_func and getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"`{key}` has no effect on `loss_type: {loss}`. Remove it, or use `{losses[0]}`.")
        return self


class GrpoSamplingSettings(Section):
    """The numbers of completions, whose defaults differ from RLOO's."""

    subject: ClassVar[str] = "Sampling"

    num_generations: int = 8
    """Completions per prompt; at least 2."""
    num_generations_eval: Annotated[int, NO_GRADIENT, AFFECTS_EVAL] = Field(8, ge=1)
    """Completions per held-out prompt. Unset: `num_generations`."""


class GrpoConfig(GrpoSettings, GrpoSamplingSettings, RlooConfig):
    """The settings of `rloom grpo`."""

    command: ClassVar[str] = "grpo"
    example: ClassVar[str] = (
        "--model_name_or_path Qwen/Qwen2.5-0.5B-Instruct --dataset_name problems.jsonl "
        "--reward_funcs rewards.py:correct --max_completion_length 1024"
    )

    @model_validator(mode="after")
    def _one_way_makes_the_advantages(self) -> Self:
        per_reward = self.multi_objective_aggregation == "normalize_then_sum"
        if self.normalize_advantages:
            raise ValueError("`normalize_advantages` is RLOO's. The nearest here is `scale_rewards: batch`.")
        if self.advantage_func and (per_reward or self.scale_rewards != "group"):
            key = "multi_objective_aggregation" if per_reward else "scale_rewards"
            raise ValueError(f"`advantage_func` makes the whole advantage, so `{key}` has no effect. Remove one.")
        if per_reward and self.scale_rewards == "none":
            raise ValueError("`normalize_then_sum` scales the rewards, and `scale_rewards` is `none`. Remove one.")
        for key in ("missing_eos_penalty", "reward_clip_range") if per_reward else ():
            if getattr(self, key):
                raise ValueError(
                    f"`{key}` acts on the sum of the rewards, which `normalize_then_sum` does not train on. Put it "
                    "into a reward function, or use `sum_then_normalize`."
                )
        return self

    def group_by_group(self) -> bool:
        """Whether each group's gradient can be taken before the step's other groups are scored.

        A factor that depends on the whole step can be applied afterwards, but only to the whole gradient.
        """
        scales_by_step = self.scale_rewards == "batch" or self.multi_objective_aggregation == "normalize_then_sum"
        divides_by_tokens = self.loss_type in ("dapo", "cispo")
        has_two_divisors = self.router_aux_loss_coef if divides_by_tokens else self.entropy_coef
        return not (has_two_divisors or (scales_by_step and not self.is_proportional_to_advantages))
