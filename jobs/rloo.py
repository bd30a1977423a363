"""Train a policy with RLOO."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from rloom.config.loading import ConfigSource, load_config
from rloom.config.rloo import RlooConfig
from rloom.data.order import prompts_for_step
from rloom.runs.folder import choose_folder, claim_folder
from rloom.runs.journal import Journal
from rloom.runs.model_card import model_card
from rloom.runs.reports import Callback, Result
from rloom.runs.terminal import ProgressDisplay, say, show_messages
from rloom.sampling.stream import Purpose, Stream

if TYPE_CHECKING:
    from actors.roles import Roles
    from cluster.group import WorkerGroup
    from rloom.rloo.setup import Data, Setup


def train(roles: Roles, data: Data, journal: Journal) -> None:
    config = roles.config
    if journal.evaluation_due(0):
        evaluate(roles, data, journal, 0)

    for step in range(1, journal.steps + 1):
        prompts = prompts_for_step(data.train.prompts, step, config)
        with journal.timing("sample"):
            rollout = roles.sample(prompts, config.num_generations, Stream(config.seed, step))
        with journal.timing("score"):
            wait_for_reference = roles.start_reference(rollout)
            scores = roles.score(rollout, journal.state(step - 1))
            reference = wait_for_reference()
        with journal.timing("train"):
            lesson = roles.learn(rollout, scores, reference)
        if journal.evaluation_due(step):
            with journal.timing("evaluate"):
                evaluate(roles, data, journal, step)
        journal.record_step(step, rollout.groups, scores, lesson)


def evaluate(roles: Roles, data: Data, journal: Journal, step: int) -> None:
    """Every evaluation has the same random streams, so a change in its completions is a change in the policy."""
    stream = Stream(roles.config.seed, 0, Purpose.EVALUATION)
    rollout = roles.sample(data.held_out.prompts, roles.config.num_generations_eval, stream)
    wait_for_reference = roles.start_reference(rollout)
    scores = roles.score(rollout, journal.state(step))
    reference = wait_for_reference()
    kl = None if reference is None else roles.logprobs(rollout) - reference
    journal.record_evaluation(step, rollout.groups, scores, kl)


def run(
    config: ConfigSource,
    *overrides: ConfigSource,
    train_dataset: Iterable[Any] | None = None,
    eval_dataset: Iterable[Any] | None = None,
    reward_funcs: Sequence[Callable[..., Any]] = (),
    callbacks: Sequence[Callback] = (),
) -> Result:
    """Run the job. `config` is a YAML file's path, a mapping or an `RlooConfig`, and so is each override.

    The data sets, and `reward_funcs` if any are given, take the place of those that the config names.
    """
    show_messages()
    settings = load_config(RlooConfig, config, *overrides, {"reward_funcs": list(reward_funcs)} if reward_funcs else {})
    folder = choose_folder(settings.output_dir, settings.run_name)

    # Torch and Ray take seconds to import, and a mistake in the config should not wait for them.
    from actors.roles import start_workers
    from cluster.connection import connect
    from rloom.rloo.setup import prepare

    setup, data = prepare(settings.model_copy(update={"output_dir": str(folder)}), train_dataset, eval_dataset)
    with connect(), start_workers(setup) as workers:
        return run_on(workers, setup, data, callbacks)


def run_on(workers: Mapping[str, WorkerGroup], setup: Setup, data: Data, callbacks: Sequence[Callback] = ()) -> Result:
    """Load the models into started workers, train, and write the results."""
    from actors.roles import Roles

    roles = Roles(setup, workers)
    config = roles.config
    assert config.max_steps is not None
    with claim_folder(config) as folder:
        say(f"Run folder: {folder.path}")
        folder.write_json("workers.json", [asdict(worker) for worker in roles.workers])
        roles.load_models(folder.path / "workers.json")

        display = ProgressDisplay(config.max_steps, config.num_print_samples)
        journal = Journal(config, len(data.train.prompts), bool(data.held_out.prompts), [folder, display, *callbacks])
        try:
            with display:
                train(roles, data, journal)
        finally:
            if roles.steps_learned == config.max_steps:  # even if the last evaluation, or a callback, then failed
                with folder.writing_final() as final:
                    roles.export(final)
                    data.tokenizer.save_pretrained(final)
                    (final / "README.md").write_text(model_card(config, setup.policy.base, journal.summary), "utf-8")
                say(f"The trained model is in {folder.path / 'final'}")

        held_out = data.held_out.accounts("eval_") if data.held_out.prompts else {}
        summary = data.train.accounts() | held_out | journal.summary
        folder.write_json("summary.json", summary)
    return Result(str(folder.path), summary)


if __name__ == "__main__":
    from jobs.cli import main_of

    main_of("rloo")
