"""The RL job: sample, score, update. It is `rloo`, `grpo` and `distill`, whose maths is in `rloom.algorithms.rl`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jobs.training import finished, load_settings, train
from rloom.algorithms.rl.advantages import AdvantageFunction
from rloom.algorithms.rl.prompt_selection import DynamicSampling, PromptSampler
from rloom.algorithms.rl.state import RLState, RolloutReport
from rloom.config.generation import tool_settings
from rloom.config.grpo import GrpoConfig
from rloom.config.loading import ConfigSource
from rloom.config.rloo import RlooConfig
from rloom.integrations.delivery import delivering
from rloom.records import Group, SamplingPurpose, SamplingSeed
from rloom.rewards.functions import ScoredGroups
from rloom.runs.model_card import CardText, model_card
from rloom.runs.reports import Callback, Result

if TYPE_CHECKING:
    from actors.rl import RLRoles
    from cluster.group import WorkerGroup
    from rloom.algorithms.rl.setup import Data, Setup
    from rloom.runs.export_record import ExportRecord
    from rloom.runs.fingerprint import Fingerprint
    from rloom.runs.folder import RunFolder


class RLJob:
    """The RL algorithm, as calls on its roles. `jobs.training` loops over its steps, and saves and recovers."""

    def __init__(self, roles: RLRoles, data: Data) -> None:
        self.roles, self._data = roles, data
        config, evaluates = roles.config, bool(data.held_out.prompts)
        self.state = RLState(config, data.train, evaluates, roles.first_eval_reward, data.conversational)
        self._advantages = AdvantageFunction(config) if isinstance(config, GrpoConfig) else None

    def train_step(self, step: int) -> RolloutReport:
        """Accumulate the gradient of each part of the rollout as it comes, and then update the policy."""
        parts = []
        for part in self.rollout(step):
            self.roles.forward_backward(part, self.state.beta)
            parts.append(part)
        carried = self.roles.carried_after(step)
        self.state.check_scored(step, parts, carried)
        if not parts:  # a partial rollout in which no group has ended
            self.roles.skip_update()
            return self.state.empty_step_report(step, carried)
        return self.state.step_report(step, parts, self.roles.update(), carried)

    def rollout(self, step: int) -> Iterator[ScoredGroups]:
        """Sample, and score the groups that end in this step, in parts. Dynamic sampling then replaces flat ones."""
        prompts, selection = self.state.prompt_sampler, DynamicSampling(self.roles.config)
        for sampled in self.roles.generate(step, prompts):
            yield self._score(step, sampled, selection)
        for redraw, count in enumerate(selection.further_rounds(), 1):
            seed = SamplingSeed(self.roles.config.seed, step, redraw=redraw)
            yield self._score(step, self.roles.generate_more(prompts.draw(count), seed, selection.sampled), selection)

    def _score(self, step: int, sampled: list[Group], selection: DynamicSampling) -> ScoredGroups:
        """Score some groups. The reference works beside the rewards, unless they decide which groups need it."""
        wait_for_reference = None if self.roles.config.dynamic_sampling else self.roles.start_reference(sampled)
        scores = self.roles.score(sampled, self.state.trainer_state(step - 1))
        kept = selection.keep(scores)
        wait_for_reference = wait_for_reference or self.roles.start_reference(list(compress(sampled, kept)))
        advantages = self._advantages(sampled, scores, kept) if self._advantages else None
        return ScoredGroups(sampled, scores, wait_for_reference(), advantages, kept)

    def evaluate(self, step: int) -> RolloutReport:
        """Evaluate with the same seeds each time, so that a change in the completions is a change in the policy."""
        roles, config = self.roles, self.roles.config
        seed = SamplingSeed(config.seed, 0, SamplingPurpose.EVALUATION)
        sampled = roles.sample(self._data.held_out.prompts, config.num_generations_eval, seed)
        wait_for_reference, state = roles.start_reference(sampled), self.state.trainer_state(step)
        scores, eval_scores = roles.score(sampled, state), roles.score_eval_rewards(sampled, state)
        scored = ScoredGroups(sampled, scores, wait_for_reference())
        logprobs = None if scored.ref_logprobs is None else roles.logprobs(sampled)
        return self.state.evaluation_report(step, scored, logprobs, eval_scores, self._data.held_out)

    def complete_final(self, folder: Path) -> None:
        """Save the tokenizer and the model card beside the weights."""
        self._data.tokenizer.save_pretrained(folder)
        text = CARDS[self.roles.config.command]
        card = model_card(text, self.roles.config, self.roles.setup.policy.base, self.state.summary)
        (folder / "README.md").write_text(card, "utf-8")

    def export_record(self) -> ExportRecord:
        from rloom.runs.export_record import ExportRecord

        return ExportRecord.of(self._data.tokenizer, stop_ids=self.roles.setup.stop_ids)

    def row_summary(self) -> dict[str, Any]:
        held_out = self._data.held_out
        return self._data.train.row_summary() | (held_out.row_summary("eval_") if held_out.prompts else {})

    def add_to_report(self, folder: RunFolder[Any]) -> None:
        """With nothing held out, answer the first step's prompts again, with the same seeds."""
        roles, config, step = self.roles, self.roles.config, self.roles.steps_trained
        prompts = PromptSampler(self._data.train, config).of_step(1)[: config.num_logged_groups]
        if prompts and not self._data.held_out.prompts:
            sampled = roles.sample(prompts, 1, SamplingSeed(config.seed, 1))
            report = RolloutReport(step, {}, sampled, roles.score(sampled, self.state.trainer_state(step)))
            folder.append("final_completions.jsonl", report.logged_rows()["completions.jsonl"])


CARD = CardText(
    "RLOO policy",
    "text-generation",
    "`reward` and `kl` are those of the last step.",
    (
        "reward_model_name_or_path",
        "max_steps",
        "prompts_per_step",
        "num_generations",
        "max_completion_length",
        "beta",
        "target_kl",
        "learning_rate",
    ),
    ("reward", "kl", "initial_eval_reward", "eval_reward"),
)
_GRPO_KEYS = ("loss_type", "loss_func", "importance_sampling_level", "scale_rewards", "multi_objective_aggregation")
GRPO_CARD = replace(CARD, title="GRPO policy", settings=(*CARD.settings, *_GRPO_KEYS, "advantage_func"))
DISTILL_CARD = CardText(
    "Distilled model",
    "text-generation",
    "`kl` is the last step's KL to the teacher, in nats a token.",
    ("teacher_model_name_or_path", "distill_top_k", "distill_weight", *CARD.settings, "loss_type"),
    ("kl", "initial_eval_kl", "eval_kl", "reward", "initial_eval_reward", "eval_reward"),
)
CARDS = {"rloo": CARD, "grpo": GRPO_CARD, "distill": DISTILL_CARD}


def run(
    config: ConfigSource,
    *overrides: ConfigSource,
    train_dataset: Iterable[Any] | None = None,
    eval_dataset: Iterable[Any] | None = None,
    reward_funcs: Sequence[Callable[..., Any]] = (),
    eval_reward_funcs: Sequence[Callable[..., Any]] = (),
    callbacks: Sequence[Callback] = (),
    tools: Sequence[Callable[..., Any]] = (),
    environment_factory: Any = None,
) -> Result:
    """Run the job. `config` is a YAML file's path, a mapping or an `RlooConfig`, and so is each override.

    The data sets and the functions, if given, take the place of those that the config names.
    """
    functions = {"reward_funcs": reward_funcs, "eval_reward_funcs": eval_reward_funcs}
    sources = [config, *overrides, tool_settings(tools, environment_factory)]
    return run_rl(RlooConfig, sources, functions, train_dataset, eval_dataset, callbacks)


def run_rl(
    schema: type[RlooConfig],
    sources: Sequence[ConfigSource],
    functions: Mapping[str, Sequence[Callable[..., Any]]],
    train_dataset: Iterable[Any] | None,
    eval_dataset: Iterable[Any] | None,
    callbacks: Sequence[Callback],
) -> Result:
    """Run the RL job with the keys and the defaults of `schema`."""
    settings = load_settings(schema, *sources, {key: list(given) for key, given in functions.items() if given})

    # Torch and Ray take seconds to import, and a mistake in the config should not wait for them.
    from actors.rl import start_workers
    from cluster.connection import connect
    from rloom.algorithms.rl.setup import prepare

    setup, data = prepare(settings, train_dataset, eval_dataset)
    with delivering(setup.config, setup.stop_ids):
        if result := finished(setup.config, fingerprint_sources(setup, data)):
            return result
        with connect(setup.config.stores_weights), start_workers(setup) as workers:
            return run_on(workers, setup, data, callbacks)


def run_on(workers: Mapping[str, WorkerGroup], setup: Setup, data: Data, callbacks: Sequence[Callback] = ()) -> Result:
    """Load the models into started workers, train, and write the results."""
    from actors.rl import RLRoles
    from actors.tools import start_tool_workers

    with start_tool_workers([setup.episodes]) as tools:
        return train(RLJob(RLRoles(setup, workers, *tools), data), fingerprint_sources(setup, data), callbacks)


def fingerprint_sources(setup: Setup, data: Data) -> Fingerprint:
    """Fingerprint the data and the models, which the config only names."""
    from rloom.runs.resuming import sources_of

    reward, eval_reward = (spec.model if spec else None for spec in (setup.reward_model, setup.eval_reward_model))
    models = setup.policy, setup.reference, reward
    return sources_of(data.checksum, *models, held_out=data.held_out_checksum, eval_reward=eval_reward)


if __name__ == "__main__":
    from jobs.cli import main_of

    main_of("rloo")
