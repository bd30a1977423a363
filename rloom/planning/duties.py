"""Which roles a job has, and the most that each is asked to do at once."""

from dataclasses import dataclass, replace

from rloom.config.generating import GeneratingConfig
from rloom.config.inference import DrawingConfig
from rloom.config.judges import judging
from rloom.config.reward import RewardConfig
from rloom.config.rloo import RlooConfig
from rloom.config.roles import has_reference_workers
from rloom.config.schema import JobConfig, Quantization, TrainingConfig
from rloom.config.scoring import ScoringConfig
from rloom.config.sft import SftConfig
from rloom.errors import UserError
from rloom.models.quantization import check_quantization
from rloom.planning.catalogue import Catalogue, Model
from rloom.planning.shape import ModelShape
from rloom.training.preparation import check_trainable

# Without data or a limit. A model's whole context would make nearly every job look too large.
_ASSUMED_TOKENS = 1024


@dataclass(frozen=True)
class Load:
    """Sequences that arrive together, as groups of `samples` that share a prompt. A plain text is a lone prompt."""

    prompt: int  # tokens
    completion: int = 0
    samples: int = 1
    groups: int | None = None  # over all workers; None for as many as they can take

    @property
    def longest(self) -> int:
        return self.prompt + self.completion


@dataclass(frozen=True)
class Duty:
    shape: ModelShape
    quantization: Quantization | None = None
    trained: bool = False
    passes: Load | None = None  # what it runs forward in micro-batches, and backward if it is trained
    sampling: tuple[Load, ...] = ()  # one at a time


Duties = dict[str, list[Duty]]  # by role, the main one first. A role with several models holds one at a time.


def duties_of(config: JobConfig, catalogue: Catalogue, longest: int | None = None) -> Duties:
    """`longest` is the data's longest sequence in tokens, with a whole completion, where that is known."""
    if isinstance(config, RlooConfig):
        duties = _rloo(config, catalogue, longest)
    elif isinstance(config, SftConfig | RewardConfig):
        return _supervised(config, catalogue, longest)
    else:
        duties = _drawing(config, catalogue, longest) if isinstance(config, DrawingConfig) else {}
    assert isinstance(config, ScoringConfig)
    sampled = [load.longest for own in duties.values() for duty in own for load in duty.sampling]
    for scoring in (config, judging(config)) if isinstance(config, RlooConfig) and config.has_judges else (config,):
        if scoring.reward_model_name_or_path:
            duties[scoring.role] = [_scoring(scoring, catalogue, max(sampled, default=longest or _ASSUMED_TOKENS))]
    if "rollout" in duties:  # last, as when the job starts its roles
        duties["rollout"] = duties.pop("rollout")
    return duties


def trained_model(config: TrainingConfig, catalogue: Catalogue) -> Model:
    classifier = isinstance(config, RewardConfig)
    return catalogue.find(config.model_name_or_path, "model_name_or_path", config.model_revision, classifier)


def _rloo(config: RlooConfig, catalogue: Catalogue, longest: int | None) -> Duties:
    check_trainable(config, [config.policy, config.reference])
    policy = trained_model(config, catalogue)
    reference = _reference(config, policy, catalogue)
    step = replace(_generated(config, policy, longest), samples=config.num_generations, groups=config.prompts_per_step)
    sampling = [step]
    held_out = config.dataset_test_split or config.eval_dataset_name or config.eval_dataset_size or config.eval_steps
    if held_out and config.eval_steps != 0:
        sampling.append(replace(step, samples=config.num_generations_eval, groups=config.max_eval_prompts))

    shape = catalogue.shape(policy, step.longest, config)
    if policy.spec.adapter and config.beta and reference is None:  # it keeps the adapter that it started from
        shape = replace(shape, parameters=shape.parameters + shape.trainable)
    in_place = () if config.rollout.dedicated else tuple(sampling)
    duties = {"policy": [Duty(shape, config.quantization, trained=True, passes=step, sampling=in_place)]}
    if reference is not None:
        duties["reference"] = [Duty(catalogue.shape(reference, step.longest), config.quantization, passes=step)]
    if config.rollout.dedicated:  # it lacks the adapter that the policy started from, which is little
        duties["rollout"] = [Duty(shape, config.quantization, sampling=tuple(sampling))]
    return duties


def _reference(config: RlooConfig, policy: Model, catalogue: Catalogue) -> Model | None:
    """None if it has no workers."""
    if not has_reference_workers(config, policy.spec.adapter_alters_base):
        return None
    named = config.reference.model_name_or_path
    return catalogue.find(named, "reference.model_name_or_path") if named else policy


def _supervised(config: SftConfig | RewardConfig, catalogue: Catalogue, longest: int | None) -> Duties:
    name, rows = ("policy", config.batch_size) if isinstance(config, SftConfig) else ("reward", None)
    check_trainable(config, [getattr(config, name)])
    model = trained_model(config, catalogue)
    length = _least(longest or config.max_length or _ASSUMED_TOKENS, model.context)
    shape = catalogue.shape(model, length, config)
    return {name: [Duty(shape, config.quantization, trained=True, passes=Load(length, groups=rows))]}


def _drawing(config: DrawingConfig, catalogue: Catalogue, longest: int | None) -> Duties:
    duties = []
    for entry in config.drawn_from():
        own = config.model_copy(update=entry.overrides)
        check_quantization(own.quantization, [config.policy])
        key = "model_name_or_path" if config.command == "sample" else f"policies.{entry.name}"
        model = catalogue.find(entry.model_name_or_path, key, entry.model_revision)
        rows = min(filter(None, (config.batch_size, config.max_rows)), default=None)
        load = replace(_generated(own, model, longest), samples=getattr(config, "num_generations", 1), groups=rows)
        duties.append(Duty(catalogue.shape(model, load.longest), own.quantization, passes=load, sampling=(load,)))
    return {"policy": duties} if duties else {}


def _scoring(config: ScoringConfig, catalogue: Catalogue, longest: int) -> Duty:
    assert config.reward_model_name_or_path is not None
    model = catalogue.find(config.reward_model_name_or_path, f"{config.role}_model_name_or_path", classifier=True)
    quantization, trained_on = (model.record.quantization, model.record.input.max_length) if model.record else (None, 0)
    check_quantization(quantization, [config.reward])
    length = _least(longest, config.reward_max_length or trained_on, model.context)
    return Duty(catalogue.shape(model, length), quantization, passes=Load(length))


def _generated(config: GeneratingConfig, model: Model, longest: int | None) -> Load:
    completion = config.max_completion_length
    by_prompt = config.max_prompt_length and config.max_prompt_length + completion
    wanted = longest or by_prompt or config.max_length or _ASSUMED_TOKENS + completion
    total = _least(wanted, config.max_length, model.context)
    if total <= completion:
        raise UserError(
            f"`max_completion_length` is {completion}, which leaves no room for a prompt within {total} tokens "
            "(the model's context, or `max_length`). Lower it."
        )
    return Load(total - completion, completion)


def _least(length: int, *limits: int | None) -> int:
    return min([length, *filter(None, limits)])
