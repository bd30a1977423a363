"""Train a policy with RLOO: sample, score, learn. The maths is in `rloom.rloo.objective`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jobs.training import finished, settings_of, train
from rloom.config.loading import ConfigSource
from rloom.config.rloo import RlooConfig
from rloom.data.order import prompts_for_step
from rloom.publishing.delivery import delivering
from rloom.rloo.journal import RolloutJournal, RolloutReport
from rloom.runs.model_card import CardText, model_card
from rloom.runs.reports import Callback, Result
from rloom.sampling.stream import Purpose, Stream

if TYPE_CHECKING:
    from actors.roles import Roles
    from cluster.group import WorkerGroup
    from rloom.rloo.setup import Data, Setup
    from rloom.runs.folder import RunFolder
    from rloom.runs.identity import Identity


class Rloo:
    def __init__(self, roles: Roles, data: Data) -> None:
        self.roles, self._data = roles, data
        prompts, evaluates = len(data.train.prompts), bool(data.held_out.prompts)
        self.journal = RolloutJournal(roles.config, prompts, evaluates, roles.first_judge, data.conversational)

    def take_step(self, step: int) -> RolloutReport:
        """A step comes in parts of whole groups. Each moves on while the next is sampled and the last is learned."""
        roles, journal, parts = self.roles, self.journal, []
        prompts_of = partial(prompts_for_step, self._data.train.prompts, config=roles.config)
        for rollout in journal.timing_waits("sample", roles.rollouts.parts(step, prompts_of)):
            with journal.timing("score"):
                wait_for_reference = roles.start_reference(rollout)
                scores = roles.score(rollout, journal.trainer_state(step - 1))
                reference = wait_for_reference()
            roles.start_learning(rollout, scores, reference, journal.beta)
            parts.append((rollout.groups, scores))
        with journal.timing("train"):
            lesson = roles.update()
        return journal.rollout(step, parts, lesson)

    def evaluate(self, step: int) -> RolloutReport:
        """Every evaluation has the same random streams, so a change in its completions is a change in the policy."""
        roles, config = self.roles, self.roles.config
        stream = Stream(config.seed, 0, Purpose.EVALUATION)
        rollout = roles.sample(self._data.held_out.prompts, config.num_generations_eval, stream)
        wait_for_reference = roles.start_reference(rollout)
        state = self.journal.trainer_state(step)
        scores, judged = roles.score(rollout, state), roles.judge(rollout, state)
        reference = wait_for_reference()
        kl = None if reference is None else roles.logprobs(rollout) - reference
        return self.journal.evaluation(step, rollout.groups, scores, kl, judged)

    def complete_final(self, folder: Path) -> None:
        self._data.tokenizer.save_pretrained(folder)
        card = model_card(CARD, self.roles.config, self.roles.setup.policy.base, self.journal.summary)
        (folder / "README.md").write_text(card, "utf-8")

    def accounts(self) -> dict[str, Any]:
        held_out = self._data.held_out
        return self._data.train.accounts() | (held_out.accounts("eval_") if held_out.prompts else {})

    def add_to_report(self, folder: RunFolder[Any]) -> None:
        """With nothing held out, it shows the first step's prompts answered again, with the same random streams."""
        roles, config, step = self.roles, self.roles.config, self.roles.steps_learned
        prompts = prompts_for_step(self._data.train.prompts, 1, config)[: config.num_logged_groups]
        if prompts and not self._data.held_out.prompts:
            rollout = roles.sample(prompts, 1, Stream(config.seed, 1))
            report = RolloutReport(step, {}, rollout.groups, roles.score(rollout, self.journal.trainer_state(step)))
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


def run(
    config: ConfigSource,
    *overrides: ConfigSource,
    train_dataset: Iterable[Any] | None = None,
    eval_dataset: Iterable[Any] | None = None,
    reward_funcs: Sequence[Callable[..., Any]] = (),
    eval_reward_funcs: Sequence[Callable[..., Any]] = (),
    callbacks: Sequence[Callback] = (),
) -> Result:
    """Run the job. `config` is a YAML file's path, a mapping or an `RlooConfig`, and so is each override.

    The data sets and the functions, if given, take the place of those that the config names.
    """
    functions = {"reward_funcs": list(reward_funcs), "eval_reward_funcs": list(eval_reward_funcs)}
    settings = settings_of(RlooConfig, config, *overrides, {key: given for key, given in functions.items() if given})

    # Torch and Ray take seconds to import, and a mistake in the config should not wait for them.
    from actors.roles import start_workers
    from cluster.connection import connect
    from rloom.rloo.setup import prepare

    setup, data = prepare(settings, train_dataset, eval_dataset)
    with delivering(setup.config, setup.stop_ids):
        if result := finished(setup.config, _sources(setup, data)):
            return result
        with connect(), start_workers(setup) as workers:
            return run_on(workers, setup, data, callbacks)


def run_on(workers: Mapping[str, WorkerGroup], setup: Setup, data: Data, callbacks: Sequence[Callback] = ()) -> Result:
    """Load the models into started workers, train, and write the results."""
    from actors.roles import Roles

    return train(Rloo(Roles(setup, workers), data), _sources(setup, data), callbacks)


def _sources(setup: Setup, data: Data) -> Identity:
    from rloom.runs.resuming import sources_of

    reward, judge = (own.model if own else None for own in (setup.reward_model, setup.judge_model))
    models = setup.policy, setup.reference, reward
    return sources_of(data.checksum, *models, held_out=data.held_out_checksum, judge=judge)


if __name__ == "__main__":
    from jobs.cli import main_of

    main_of("rloo")
