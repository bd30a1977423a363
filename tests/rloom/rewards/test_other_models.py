"""Reward models that rloom did not train score as their own code scores them."""

import json

import numpy as np
import pytest
import sentencepiece
import torch
from datasets import Dataset
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from rloom.algorithms.reward_model.trainer import RewardTrainer
from rloom.engine.ranks import Ranks
from rloom.errors import UserError
from rloom.models.spec import find_causal
from rloom.rewards.formatting import FILE_NAME, InputFormat, RewardRecord
from rloom.rewards.scorer import Scorer
from tests import oracles, tiny

CHAT = [{"role": "user", "content": "the film"}]
ANSWERS = ["good", "", "not very good</s>", "bad but I liked the long cold film"]
PAIRS = [
    {
        "chosen": [*CHAT, {"role": "assistant", "content": good}],
        "rejected": [*CHAT, {"role": "assistant", "content": bad}],
    }
    for good, bad in zip(ANSWERS[::2], ANSWERS[1::2], strict=True)
]


@pytest.fixture
def scores_of(setup_of, tmp_path):
    def score(model, prompt=CHAT, answers=ANSWERS, **changes):
        prompts = tiny.write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": prompt}])
        setup = setup_of(reward_model_name_or_path=str(model), dataset_name=prompts, **changes)
        scorer = Scorer(setup.reward_model, setup.config.reward, 4096, Ranks.alone())
        score.packs = scorer.model.module.packs
        return scorer.score([tiny.text_group(prompt, answers)]).values[0]

    return score


def in_transformers(model, tokenizer=None):
    tokenizer = tokenizer or tiny.word_tokenizer(chat=True)
    chats = [[*CHAT, {"role": "assistant", "content": answer}] for answer in ANSWERS]
    return torch.cat([model(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits[0] for chat in chats])


def trl_trainer(folder, architecture="llama", **arguments):
    import trl

    base = tiny.save(folder / "base", tiny.classifier(architecture), tiny.word_tokenizer(chat=True))
    settings = trl.RewardConfig(str(folder), use_cpu=True, bf16=False, gradient_checkpointing=False)
    trainer = trl.RewardTrainer(base, settings, train_dataset=Dataset.from_list(PAIRS), **arguments)
    trainer.save_model(str(folder / "trl"))
    assert trainer.model.config.pad_token_id == tiny.EOS
    return trainer


@pytest.mark.parametrize("lora", [False, True], ids=["whole", "adapter"])
@pytest.mark.parametrize(("architecture", "packs"), [("llama", True), ("bloom", False)])
def test_trls_model_is_read_before_an_eos_that_is_its_pad_token(scores_of, tmp_path, architecture, packs, lora):
    adapter = LoraConfig(task_type="SEQ_CLS", init_lora_weights=False) if lora else None
    model = trl_trainer(tmp_path, architecture, peft_config=adapter).model.eval()
    np.testing.assert_allclose(scores_of(tmp_path / "trl"), in_transformers(model).detach(), atol=1e-5)
    assert scores_of.packs == packs


def test_training_goes_on_from_trls_model_with_trls_step_and_records_where_it_reads(
    ranking_of, scores_of, alone, tmp_path
):
    theirs = trl_trainer(tmp_path)
    theirs.model.get_input_embeddings().padding_idx = tiny.EOS  # as once it has been saved and loaded
    loss = theirs.compute_loss(theirs.model, theirs.data_collator(list(theirs.train_dataset)))
    loss.backward()
    setup, data = ranking_of(PAIRS, model_name_or_path=tmp_path / "trl", dataset_name=None)
    ours, final = RewardTrainer(setup, alone), tmp_path / "final"
    assert ours.train_step(data.train.rankings(slice(None)))["loss"] == pytest.approx(loss.item(), rel=1e-5)
    ours.export(final)
    data.tokenizer.save_pretrained(final)
    RewardRecord(input=setup.format).save(final)

    saved = AutoModelForSequenceClassification.from_pretrained(final)
    moved = oracles.weights(theirs.model) - oracles.weights(saved)
    assert oracles.relative_error(moved, oracles.gradient(theirs.model)) < 1e-4
    np.testing.assert_allclose(scores_of(final), in_transformers(saved).detach(), atol=1e-5)
    assert json.loads((final / FILE_NAME).read_text())["format_version"] == 2
    assert ranking_of(PAIRS, model_name_or_path=final, dataset_name=None)[0].skipped_id == tiny.EOS


def test_a_run_that_began_at_the_last_token_goes_on_there(ranking_of, tmp_path):
    model = tiny.save(tmp_path / "model", tiny.classifier("llama", pad_token_id=tiny.EOS), tiny.word_tokenizer())

    def skipped(**changes):
        return ranking_of(model_name_or_path=model, output_dir=tmp_path, **changes)[0].skipped_id

    assert (skipped(), skipped(keep_score_position=False)) == (tiny.EOS, None)
    (tmp_path / "progress").mkdir()
    (tmp_path / "summary.json").write_text('{"steps": 1}')
    for identity, expected in ({"keep_score_position": True}, tiny.EOS), ({}, None):
        (tmp_path / "progress/training.json").write_text(json.dumps({"identity": identity}))
        assert skipped() == expected


def test_rlooms_own_model_is_read_at_its_last_token_whatever_its_pad_token(scores_of, tmp_path):
    model = tiny.classifier("llama", pad_token_id=tiny.EOS)
    tiny.save(tmp_path, model, tiny.word_tokenizer(chat=True))
    RewardRecord(input=InputFormat(style="chat", max_length=64)).save(tmp_path)
    record = json.loads((tmp_path / FILE_NAME).read_text())
    assert record["format_version"] == 1 and not {"skipped_token_id", "openrlhf"} & set(record["input"])
    model.config.pad_token_id = None
    np.testing.assert_allclose(scores_of(tmp_path), in_transformers(model).detach(), atol=1e-5)


def as_openrlhf_saves(folder, head, **config):
    """A scoring function for texts that are framed already: the head at the last token, with no BOS added."""
    model, tokenizer = tiny.classifier("llama", pad_token_id=tiny.EOS), tiny.word_tokenizer(chat=True)
    tokenizer.chat_template = tiny.CHAT_TEMPLATE.replace("{{ eos_token }}", "{{ eos_token + '\\n' }}")
    tiny.save(folder, model, tokenizer)
    weights = {name.replace("score.", f"{head}."): own for name, own in load_file(folder / "model.safetensors").items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    settings = {key: own for key, own in json.loads((folder / "config.json").read_text()).items() if "label" not in key}
    settings |= {"architectures": ["RewardModel"], "normalize_reward": False, "mean": 0.5, "std": 2.0} | config
    (folder / "config.json").write_text(json.dumps(settings))

    @torch.no_grad()
    def score(text):
        ids = tokenizer(text, add_special_tokens=False, return_tensors="pt")["input_ids"]
        return model.score(model.model(ids)[0][0, -1]).item()

    return score


@pytest.mark.parametrize(
    ("head", "config"),
    [
        ("score", {"value_head_prefix": "score"}),
        ("value_head", {"value_head_prefix": "value_head"}),
        ("value_head", {"architectures": ["LLMForSequenceRegression"]}),
    ],
)
def test_openrlhfs_model_is_read_at_the_eos_that_ends_each_text(scores_of, tmp_path, head, config):
    score = as_openrlhf_saves(tmp_path, head, **config)
    expected = np.array([score(f"<s>user the film</s>\nassistant {answer}</s>") for answer in ANSWERS])
    np.testing.assert_allclose(scores_of(tmp_path), expected, atol=1e-5)
    np.testing.assert_allclose(scores_of(tmp_path, reward_standardize=True), (expected - 0.5) / 2, atol=1e-5)
    expected = [score("we liked it </s>"), score("we hated it</s>")]
    np.testing.assert_allclose(scores_of(tmp_path, "we", [" liked it\n", " hated it</s>"]), expected, atol=1e-5)
    with pytest.raises(UserError, match="is a reward model, not a causal"):
        find_causal(str(tmp_path), "key", None, False)


@pytest.mark.parametrize("stage", [0, 3])
def test_training_goes_on_from_openrlhfs_model_and_saves_a_plain_one(ranking_of, scores_of, alone, tmp_path, stage):
    start, final = tmp_path / "start", tmp_path / "final"
    as_openrlhf_saves(start, "value_head", value_head_prefix="value_head")
    setup, data = ranking_of(PAIRS, model_name_or_path=start, dataset_name=None, **{"reward.zero_stage": stage})
    trainer = RewardTrainer(setup, alone)
    np.testing.assert_allclose(trainer.eval_step(data.train.rankings(slice(None))), scores_of(start), atol=1e-5)
    trainer.export(final)
    data.tokenizer.save_pretrained(final)
    RewardRecord(input=setup.format).save(final)
    np.testing.assert_allclose(scores_of(final), scores_of(start), atol=1e-5)
    assert not any(AutoModelForSequenceClassification.from_pretrained(final, output_loading_info=True)[1].values())


def test_a_tokenizer_that_has_only_a_sentencepiece_model_loads(scores_of, tmp_path):
    special = {"pad_piece": "[PAD]", "bos_piece": "[CLS]", "eos_piece": "[SEP]", "unk_piece": "[UNK]"}
    special |= {"pad_id": 0, "bos_id": 1, "eos_id": 2, "unk_id": 3, "user_defined_symbols": ["[MASK]"]}
    with (tmp_path / "spm.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([tiny.WORDS, *tiny.PROMPTS]),
            model_writer=file,
            vocab_size=40,
            minloglevel=2,
            **special,
        )
    (tmp_path / "tokenizer_config.json").write_text('{"do_lower_case": false, "vocab_type": "spm"}')
    model = tiny.classifier("deberta-v2", vocab_size=40)
    tiny.save(tmp_path, model)
    pieces = sentencepiece.SentencePieceProcessor(str(tmp_path / "spm.model"))
    ids = [1, *pieces.encode("the film"), 2, *pieces.encode("was not bad"), 2]
    assert AutoTokenizer.from_pretrained(tmp_path)("the film", "was not bad")["input_ids"] == ids
    expected = model(torch.tensor([ids])).logits[0].detach()
    np.testing.assert_allclose(scores_of(tmp_path, "the film", ["was not bad"]), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("has_template", "changes", "warns"),
    [
        (True, {}, True),
        (False, {}, False),
        (True, {"reward_input": "chat"}, False),
        (True, {"reward_input": "concat"}, False),
    ],
)
def test_bare_text_for_a_model_with_a_chat_template_is_warned_of(
    setup_of, ranking_of, tmp_path, caplog, has_template, changes, warns
):
    model = tiny.save(tmp_path, tiny.classifier("llama"), tiny.word_tokenizer(chat=has_template))
    setup_of(reward_model_name_or_path=model, **changes)
    ranking_of(model_name_or_path=model, **changes)
    assert caplog.text.count("is fed plain text") == 2 * warns
