import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model

from rloom.engine.ranks import Ranks
from rloom.errors import UserError
from rloom.rewards.scorer import Scorer
from tests import tiny

TEXTS = [" good", "", " not very good but I liked the long cold film"]
CHAT = [{"role": "user", "content": "the film"}]


@pytest.fixture
def reward_setup(setup_of, tmp_path):
    def build(model, tokenizer, conversational=False, **changes):
        if conversational:
            changes["dataset_name"] = tiny.write_jsonl(tmp_path / "chat.jsonl", [{"prompt": CHAT}])
        return setup_of(reward_model_name_or_path=tiny.save(tmp_path / "reward", model, tokenizer), **changes)

    return build


def scores(setup, prompt="the film"):
    scorer = Scorer(setup.reward_model, setup.config.reward, 4096, Ranks.alone())
    return scorer.score([tiny.text_group(prompt, TEXTS)]).values[0]


@torch.no_grad()
def alone(model, encodings):
    return torch.cat(
        [model(**{key: torch.tensor(ids).view(1, -1) for key, ids in e.items()}).logits for e in encodings]
    )


@pytest.mark.parametrize("pad_id", [None, tiny.EOS])
@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_a_causal_model_is_read_where_transformers_reads_it(reward_setup, architecture, pad_id):
    tokenizer = tiny.word_tokenizer(chat=True)
    model = tiny.classifier(architecture, pad_token_id=pad_id)
    setup = reward_setup(model, tokenizer, conversational=True)
    ids = [
        tokenizer.apply_chat_template([*CHAT, {"role": "assistant", "content": t.lstrip()}])["input_ids"] for t in TEXTS
    ]
    assert all(line.count(tiny.BOS) == 1 and line[-1] == tiny.EOS for line in ids)
    expected = alone(model, [{"input_ids": line} for line in ids])
    np.testing.assert_allclose(scores(setup, CHAT), expected[:, 0], atol=1e-5)


@pytest.mark.parametrize(("architecture", "style"), [("deberta-v2", "auto"), ("bert", "pair")])
def test_a_pair_model_reads_question_and_answer_as_two_texts(reward_setup, architecture, style):
    model, tokenizer = tiny.classifier(architecture), tiny.encoder_tokenizer()
    expected = alone(model, [tokenizer(["the film"], [text]) for text in TEXTS])
    np.testing.assert_allclose(
        scores(reward_setup(model, tokenizer, reward_input=style), CHAT), expected[:, 0], atol=1e-5
    )


@pytest.mark.parametrize("label", ["Good", "good", 1])
def test_a_label_makes_the_score_that_classs_probability(reward_setup, label):
    model, tokenizer = tiny.classifier(num_labels=3, id2label={0: "Bad", 1: "Good", 2: "Odd"}), tiny.encoder_tokenizer()
    expected = alone(model, [tokenizer("the film" + text) for text in TEXTS]).softmax(-1)[:, 1]
    np.testing.assert_allclose(scores(reward_setup(model, tokenizer, reward_label=label)), expected, atol=1e-5)


def test_several_classes_need_a_label(reward_setup):
    with pytest.raises(UserError, match=r"LABEL_0, LABEL_1\. Set `reward_label`"):
        reward_setup(tiny.classifier(num_labels=2), tiny.encoder_tokenizer())


@pytest.mark.parametrize(
    ("encoder", "changes", "expected"),
    [
        (False, {}, "<s> liked the long cold film was good"),
        (False, {"reward_append_eos": True}, "<s> the long cold film was good</s>"),
        (True, {}, "[CLS] the long cold film was good [SEP]"),
        (True, {"reward_input": "pair"}, "[CLS] long cold film [SEP] was good [SEP]"),
    ],
)
def test_over_the_limit_the_oldest_context_goes_and_special_tokens_stay(reward_setup, encoder, changes, expected):
    parts = (
        (tiny.classifier(), tiny.encoder_tokenizer()) if encoder else (tiny.classifier("llama"), tiny.word_tokenizer())
    )
    formatter = reward_setup(*parts, reward_max_length=8, **changes).reward_model.formatter()
    encoded = formatter.encode("<s>we liked the long cold film", " was good", ended=True)
    assert encoded.truncated
    assert formatter.tokenizer.decode(encoded.token_ids).replace("<s> ", "<s>") == expected.replace("<s> ", "<s>")


@pytest.mark.parametrize(
    ("style", "prompt"),
    [("chat", "we"), ("chat", CHAT), ("concat", "we"), ("concat", "<s>we"), ("concat", CHAT)],
    ids=str,
)
def test_the_reward_model_sees_exactly_one_bos(reward_setup, prompt, style):
    setup = reward_setup(tiny.classifier("llama"), tiny.word_tokenizer(chat=True), reward_input=style)
    ids = setup.reward_model.formatter().encode(prompt, " good", ended=True).token_ids.tolist()
    assert (ids[0], ids.count(tiny.BOS)) == (tiny.BOS, 1)


def test_a_model_without_a_tokenizer_borrows_that_of_a_policy_of_its_family(reward_setup):
    expected = alone(tiny.classifier("llama"), [tiny.word_tokenizer()("the film" + text) for text in TEXTS])
    np.testing.assert_allclose(scores(reward_setup(tiny.classifier("llama"), None)), expected[:, 0], atol=1e-5)


def test_a_lora_reward_model_brings_its_own_head_or_is_refused(reward_setup, files):
    base = type(tiny.classifier("llama")).from_pretrained(files.policy, num_labels=1)
    model = get_peft_model(base, LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)).eval()
    expected = alone(model, [tiny.word_tokenizer()("the film" + text) for text in TEXTS])
    np.testing.assert_allclose(scores(reward_setup(model, None)), expected[:, 0], atol=1e-5)

    headless = get_peft_model(type(base).from_pretrained(files.policy, num_labels=1), LoraConfig())
    with pytest.raises(UserError, match="no trained scoring head"):
        reward_setup(headless, None)


def test_a_tokenizer_with_more_tokens_than_the_model_is_refused(reward_setup):
    with pytest.raises(UserError, match="only 10 embeddings"):
        reward_setup(tiny.classifier(vocab_size=10), tiny.encoder_tokenizer())
