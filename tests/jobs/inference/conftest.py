import itertools
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest

from actors.inference import start_workers
from jobs import inference
from jobs.commands import SCHEMAS
from jobs.evaluate import Evaluation
from jobs.sample import RejectionSampling
from jobs.score import Scoring
from rloom.config.loading import load_config
from tests import tiny

JOBS = {"score": Scoring, "sample": RejectionSampling, "evaluate": Evaluation}


@pytest.fixture(scope="module")
def run(cluster, files, tmp_path_factory):
    """Runs a job on `workers` warm actors for each role."""
    pools, numbers, runs = {}, itertools.count(), tmp_path_factory.mktemp("inference-runs")

    def job_of(command, rows, *settings):
        limit = {} if command == "score" else {"max_completion_length": 8}
        own = {"reward_model_name_or_path": files.reward, "output_dir": runs / str(next(numbers))} | limit
        return JOBS[command](load_config(SCHEMAS[command], own, *settings), rows)

    def run(command, rows=None, workers=1, callbacks=(), **settings):
        if workers not in pools:
            sizes = dict.fromkeys(("policy.workers", "reward.workers", "reward_func_workers"), workers)
            everything = job_of(
                "sample", [{"prompt": "a"}], sizes, {"model_name_or_path": files.policy, "reward_funcs": "a:b"}
            )
            pools[workers] = stack.enter_context(start_workers(everything.setup, workers))
        job = job_of(command, rows, settings)
        job.check()
        needed = {
            "policy": job.setup.policies,
            "reward": job.setup.reward_model,
            "reward_funcs": job.setup.config.reward_funcs,
        }
        result = inference.run_on({role: pools[workers][role] for role in needed if needed[role]}, job, callbacks)
        folder = Path(result.output_dir)
        return SimpleNamespace(folder=folder, summary=result.summary, rows=tiny.read_jsonl(folder / "results.jsonl"))

    with ExitStack() as stack:
        yield run


@pytest.fixture(scope="package")
def other(tmp_path_factory):
    """A policy with other weights."""
    return tiny.save(tmp_path_factory.mktemp("other"), tiny.causal(seed=5), tiny.word_tokenizer())
