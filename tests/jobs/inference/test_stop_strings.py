import pytest

from rloom.algorithms.sft import algorithm as sft
from rloom.config.loading import load_config
from rloom.config.sft import SftConfig
from tests import tiny

pytestmark = pytest.mark.ray


def test_samples_end_at_a_stop_string_on_any_layout_and_sft_learns_to_end_there(run, files):
    strings = ["oo", " ver", "ked"]  # within words, since `completion` lacks the special tokens between them
    settings = {"model_name_or_path": files.policy, "num_generations": 4, "keep_top": 4, "stop_strings": strings}
    settings |= {"stop_token": []}
    one, two = (run("sample", tiny.prompt_rows(6), workers, **settings) for workers in (1, 2))
    assert one.rows == [pytest.approx(row, abs=1e-5) for row in two.rows]

    config = load_config(SftConfig, {"model_name_or_path": files.policy, "dataset_name": one.folder / "results.jsonl"})
    samples = sft.prepare(config)[1].train.samples(slice(None))
    for row, sample in zip(one.rows, samples, strict=True):
        learned = tiny.word_tokenizer().decode(sample.token_ids[sample.loss_mask])
        assert learned == row["completion"].strip() + "</s>" * row["ended"]
        assert row["ended"] == any(string in row["completion"] for string in strings)
        assert not any(string in row["completion"].rpartition(" ")[0] for string in strings)
    assert {row["ended"] for row in one.rows} == {True, False}
