"""Which roles a job has, and the most that each is asked to do at once."""

from dataclasses import dataclass, replace
from functools import singledispatch

from rloom.config.distill import DistillConfig
from rloom.config.dpo import DpoConfig
from rloom.config.generation import GeneratingConfig
from rloom.config.inference import InferenceConfig, SamplingJobConfig
from rloom.config.reward import RewardConfig
from rloom.config.rloo import RlooConfig
from rloom.config.roles import ComparingConfig, has_reference_workers
from rloom.config.schema import JobConfig, Quantization, SupervisedConfig, TrainingConfig
from rloom.config.scoring import ScoringConfig, eval_reward_config
from rloom.errors import UserError
from rloom.models.quantization import check_quantization
from rloom.models.spec import check_trainable
from rloom.planning.models import Model, ModelCatalog, ModelShape

# The sequence length when there is neither data nor a limit. A model's whole context would make nearly every job look
# too large.
_ASSUMED_TOKENS = 1024


@dataclass(frozen=True)
class SequenceLoad:
    """Sequences that arrive together, as groups of `samples` that share a prompt. A plain text is a lone prompt."""

    prompt: int  # tokens
    completion: int = 0
    samples: int = 1
    groups: int | None = None  # over all workers; None for as many as they can take
    tokens_per_step: int | None = None  # of a partial rollout, whose groups count those that are carried over

    @property
    def longest(self) -> int:
        return self.prompt + self.completion


@dataclass(frozen=True)
class RoleWorkload:
    """One model of a role, and the most that the role does with it at once."""

    shape: ModelShape
    quantization: Quantization | None = None
    trained: bool = False
    passes: SequenceLoad | None = None  # what it runs forward in micro-batches, and backward if it is trained
    sampling: tuple[SequenceLoad, ...] = ()  # one at a time


# By role, the main one first. A role with several models holds one at a time.
Workloads = dict[str, list[RoleWorkload]]


@singledispatch
def workloads_of(config: JobConfig, catalog: ModelCatalog, longest: int | None = None) -> Workloads:
    """The workload of each role of a job. A command with other roles than its config's base class registers its own.

    `longest` is the data's longest sequence in tokens, with a whole completion, where that is known.
    """
    raise NotImplementedError(f"{type(config).__name__} has no workloads in {__name__}.")


def trained_model(config: TrainingConfig, catalog: ModelCatalog) -> Model:
    """Find the model that the job trains."""
    classifier = isinstance(config, RewardConfig)
    return catalog.find(config.model_name_or_path, "model_name_or_path", config.model_revision, classifier)


@workloads_of.register
def _of_rl(config: RlooConfig, catalog: ModelCatalog, longest: int | None = None) -> Workloads:
    workloads = _rloo_workloads(config, catalog, longest)
    for scoring in (config, eval_reward_config(config)) if config.has_eval_rewards else (config,):
        workloads |= _reward_workloads(scoring, workloads, catalog, longest)
    if "rollout" in workloads:  # last, as when the job starts its roles
        workloads["rollout"] = workloads.pop("rollout")
    return workloads


@workloads_of.register
def _of_supervised(config: SupervisedConfig, catalog: ModelCatalog, longest: int | None = None) -> Workloads:
    check_trainable(config, [getattr(config, config.trained_role)])
    model = trained_model(config, catalog)
    length = _capped(longest or getattr(config, "max_length", None) or _ASSUMED_TOKENS, model.context)
    rows = None if isinstance(config, RewardConfig) else config.batch_size  # a row of preferences has several texts
    shape, load = catalog.shape(model, length, config), SequenceLoad(length, groups=rows)
    return {config.trained_role: [RoleWorkload(shape, config.quantization, trained=True, passes=load)]}


@workloads_of.register
def _of_dpo(config: DpoConfig, catalog: ModelCatalog, longest: int | None = None) -> Workloads:
    check_trainable(config, [config.policy, config.reference])
    policy = trained_model(config, catalog)
    length = _capped(longest or config.max_length or _ASSUMED_TOKENS, policy.context)
    # Nearly all of a text may be its prompt, and a scored list has any number of responses.
    shape, load = catalog.shape(policy, length, config), SequenceLoad(length - length // 4, length // 4, samples=2)
    reference = _reference(config, policy, catalog)
    if config.precompute_ref_log_probs:
        reference = _named_reference(config, policy, catalog)
    elif reference is None and policy.spec.adapter:  # it keeps the adapter that it started from
        shape = replace(shape, parameters=shape.parameters + shape.trainable)
    workloads = {"policy": [RoleWorkload(shape, config.quantization, trained=True, passes=load)]}
    if reference is not None:
        frozen = RoleWorkload(catalog.shape(reference, length), config.quantization, passes=load)
        workloads.setdefault("policy" if config.precompute_ref_log_probs else "reference", []).append(frozen)
    return workloads


@workloads_of.register
def _of_inference(config: InferenceConfig, catalog: ModelCatalog, longest: int | None = None) -> Workloads:
    workloads = _sampling_workloads(config, catalog, longest) if isinstance(config, SamplingJobConfig) else {}
    return workloads | _reward_workloads(config, workloads, catalog, longest)


def _reward_workloads(
    config: ScoringConfig, others: Workloads, catalog: ModelCatalog, longest: int | None
) -> Workloads:
    if not config.reward_model_name_or_path:
        return {}
    sampled = [load.longest for role in others.values() for workload in role for load in workload.sampling]
    return {config.role: [_scoring_workload(config, catalog, max(sampled, default=longest or _ASSUMED_TOKENS))]}


def _rloo_workloads(config: RlooConfig, catalog: ModelCatalog, longest: int | None) -> Workloads:
    frozen = config.teacher_weights if isinstance(config, DistillConfig) else config
    check_trainable(config, [config.policy])
    check_quantization(frozen.quantization, [config.reference])
    policy = trained_model(config, catalog)
    reference = _reference(config, policy, catalog)
    step = replace(
        _generation_load(config, policy, longest), samples=config.num_generations, groups=config.max_groups_sampled
    )
    sampling = [replace(step, tokens_per_step=config.rollout.tokens_per_step)]
    held_out = config.dataset_test_split or config.eval_dataset_name or config.eval_dataset_size or config.eval_steps
    if held_out and config.eval_steps != 0:
        sampling.append(replace(step, samples=config.num_generations_eval, groups=config.max_eval_prompts))

    shape = catalog.shape(policy, step.longest, config)
    if policy.spec.adapter and config.has_reference and reference is None:  # it keeps the adapter that it started from
        shape = replace(shape, parameters=shape.parameters + shape.trainable)
    colocated = () if config.rollout.dedicated else tuple(sampling)
    workloads = {"policy": [RoleWorkload(shape, config.quantization, trained=True, passes=step, sampling=colocated)]}
    if reference is not None:
        workloads["reference"] = [
            RoleWorkload(catalog.shape(reference, step.longest), frozen.quantization, passes=step)
        ]
    if config.rollout.dedicated:  # it lacks the adapter that the policy started from, which is little
        workloads["rollout"] = [RoleWorkload(shape, config.quantization, sampling=tuple(sampling))]
    return workloads


def _reference(config: ComparingConfig, policy: Model, catalog: ModelCatalog) -> Model | None:
    """Find the reference model or the teacher, or return None if it has no workers."""
    if isinstance(config, DistillConfig):
        name, revision = config.teacher_model_name_or_path, config.teacher_model_revision
        return catalog.find(name, "teacher_model_name_or_path", revision)
    has_workers = has_reference_workers(config, policy.spec.adapter_alters_base)
    return _named_reference(config, policy, catalog) if has_workers else None


def _named_reference(config: ComparingConfig, policy: Model, catalog: ModelCatalog) -> Model:
    named = config.reference.model_name_or_path
    return catalog.find(named, "reference.model_name_or_path") if named else policy


def _sampling_workloads(config: SamplingJobConfig, catalog: ModelCatalog, longest: int | None) -> Workloads:
    workloads = []
    for entry in config.sampled_policies():
        policy_config = config.model_copy(update=entry.overrides)
        check_quantization(policy_config.quantization, [config.policy])
        key = "model_name_or_path" if config.command == "sample" else f"policies.{entry.name}"
        model = catalog.find(entry.model_name_or_path, key, entry.model_revision)
        rows = min(filter(None, (config.batch_size, config.max_rows)), default=None)
        load = replace(
            _generation_load(policy_config, model, longest), samples=getattr(config, "num_generations", 1), groups=rows
        )
        workloads.append(
            RoleWorkload(catalog.shape(model, load.longest), policy_config.quantization, passes=load, sampling=(load,))
        )
    return {"policy": workloads} if workloads else {}


def _scoring_workload(config: ScoringConfig, catalog: ModelCatalog, longest: int) -> RoleWorkload:
    assert config.reward_model_name_or_path is not None
    model = catalog.find(config.reward_model_name_or_path, f"{config.role}_model_name_or_path", classifier=True)
    quantization, trained_on = (model.record.quantization, model.record.input.max_length) if model.record else (None, 0)
    check_quantization(quantization, [config.reward])
    length = _capped(longest, config.reward_max_length or trained_on, model.context)
    return RoleWorkload(catalog.shape(model, length), quantization, passes=SequenceLoad(length))


def _generation_load(config: GeneratingConfig, model: Model, longest: int | None) -> SequenceLoad:
    completion = config.max_completion_length
    by_prompt = config.max_prompt_length and config.max_prompt_length + completion
    wanted = longest or by_prompt or config.max_length or _ASSUMED_TOKENS + completion
    total = _capped(wanted, config.max_length, model.context)
    if total <= completion:
        raise UserError(
            f"`max_completion_length` is {completion}, which leaves no room for a prompt within {total} tokens "
            "(the model's context, or `max_length`). Lower it."
        )
    return SequenceLoad(total - completion, completion)


def _capped(length: int, *limits: int | None) -> int:
    return min([length, *filter(None, limits)])
