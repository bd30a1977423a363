"""What `rloom distill` checks and refuses before any weights load."""

import pytest
import yaml

from rloom.algorithms.rl.setup import prepare
from rloom.config.distill import DistillConfig
from rloom.config.loading import dump_config, load_config
from rloom.errors import UserError
from tests import tiny


@pytest.fixture
def setup_with(files, tmp_path):
    def build(tokenizer, rows=tiny.VOCABULARY, **changes):
        teacher = tiny.save(tmp_path, tiny.causal(vocab_size=rows).config, tokenizer)  # it has no weights
        settings = {"model_name_or_path": files.policy, "teacher_model_name_or_path": teacher}
        settings |= {"dataset_name": files.prompts, "max_completion_length": 8}
        return prepare(load_config(DistillConfig, settings, changes))[0]

    return build


def with_a_new_token():
    tokenizer = tiny.word_tokenizer()
    tokenizer.add_tokens(["<think>"])
    return tokenizer


@pytest.mark.parametrize(
    ("tokenizer", "rows", "message"),
    [
        (tiny.encoder_tokenizer(), 40, "'<unk>' is the id 0 in the student's, and missing in the teacher's"),
        (with_a_new_token(), 40, "'<think>' is missing in the student's"),
        (tiny.word_tokenizer(), tiny.VOCABULARY - 1, "assistant' is the id 25 in the student's, and missing"),
        (None, tiny.VOCABULARY, "cannot be compared"),
    ],
    ids=["other ids", "one more token", "too few rows", "no tokenizer"],
)
def test_a_teacher_with_another_vocabulary_is_refused(setup_with, tokenizer, rows, message):
    with pytest.raises(UserError, match=message):
        setup_with(tokenizer, rows)


def test_the_teacher_has_its_own_quantisation_and_reports_only_ids_that_the_student_has(setup_with):
    setup = setup_with(tiny.word_tokenizer(), 64, use_peft=True, load_in_8bit=True, distill_top_k=1000)
    teacher = setup.for_reference()
    assert (teacher.weights.quantization, teacher.top_k.k, teacher.top_k.vocabulary) == (None, *[tiny.VOCABULARY] * 2)
    assert load_config(DistillConfig, yaml.safe_load(dump_config(setup.config))) == setup.config


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"beta": 0.5}, "set `distill_top_k`"),
        ({"dynamic_sampling": True}, "acts on rewards, and there are none"),
        ({"reward_funcs": "a:b", "num_generations": 1}, "2 or more"),
        ({"reference.model_name_or_path": "other"}, "see `teacher_model_name_or_path`"),
        ({"teacher_model_name_or_path": {"maths": "a", "code": "b"}}, "takes one teacher"),
    ],
    ids=str,
)
def test_a_setting_that_would_not_be_honoured_is_refused(setup_with, changes, message):
    with pytest.raises(UserError, match=message):
        setup_with(tiny.word_tokenizer(), **changes)
