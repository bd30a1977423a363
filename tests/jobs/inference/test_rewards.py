"""What reward functions get in the jobs that train nothing, and jobs in which they score nothing."""

import json

import pytest

from rloom.errors import RunError
from tests import reasoners, tiny

pytestmark = pytest.mark.ray

ALONE = {"reward_model_name_or_path": None}
ROWS = [{"prompt": [{"role": "user", "content": prompt}]} for prompt in tiny.PROMPTS[:2]]


@pytest.fixture(scope="module")
def reasoner(tmp_path_factory):
    return reasoners.save(tmp_path_factory.mktemp("reasoner"), "deepseek_r1_distill")


@pytest.fixture
def opened():
    def opened(completions, completions_with_special_tokens):
        texts = zip((turns[0]["content"] for turns in completions), completions_with_special_tokens, strict=True)
        return [all(text.startswith("<think>\n") for text in pair) for pair in texts]

    return ALONE | {"reward_funcs": [opened]}


def test_sample_scores_and_writes_whole_reasoning(run, reasoner, opened):
    rows = run("sample", ROWS, model_name_or_path=reasoner, num_generations=2, **opened).rows
    assert [(row["reward"], row["completion"][:8]) for row in rows] == [(1, "<think>\n")] * 2


def test_evaluate_scores_the_answers_of_an_older_release_as_it_does_the_baselines(run, reasoner, opened, tmp_path):
    settings = opened | {"policies": {"first": reasoner, "second": reasoner}, "output_dir": tmp_path}
    expected = run("evaluate", ROWS, **settings).rows
    assert [(row["first_score"], row["second_score"]) for row in expected] == [(1, 1)] * 2

    first_pass, last_pass = sorted((tmp_path / "progress").glob("*.jsonl"))
    batches = tiny.read_jsonl(first_pass)
    for note in (note for batch in batches for note in batch["notes"]):
        del note["with_special_tokens"]
        note |= {"text": note["text"].removeprefix("<think>\n"), "score": 0.0, "rewards": {"opened": 0.0}}
    first_pass.write_text("".join(json.dumps(batch) + "\n" for batch in batches))
    for file in (last_pass, tmp_path / "results.jsonl", tmp_path / "summary.json"):
        file.unlink()
    assert run("evaluate", ROWS, **settings).rows == expected


@pytest.mark.parametrize("command", ["score", "sample", "evaluate"])
def test_a_job_that_scores_nothing_fails(run, files, tmp_path, caplog, command):
    rows = [{"prompt": "the film", "completion": "was good"}]
    settings = ALONE | ({"policies": {"only": files.policy}} if command == "evaluate" else {})
    with pytest.raises(RunError, match=r"None of the \d responses has a score"):
        run(command, rows, **settings, reward_funcs=[lambda prompts: [None] * len(prompts)], output_dir=tmp_path)
    assert "No response of the first batch has a score" in caplog.text
    assert not (tmp_path / "summary.json").exists()
