"""Small preference data, and a reward model's loss worked out with plain transformers, one text at a time."""

import itertools
import math

import numpy as np
import torch

from tests import tiny

PAIRS = [
    {"prompt": "the film was", "chosen": " very good", "rejected": " very bad and long", "margin": 0.5},
    {"prompt": "we", "chosen": " liked it", "rejected": " hated the cold soup but liked it", "margin": 0.0},
    {"prompt": "I liked the long film but the soup", "chosen": " was warm", "rejected": "", "margin": 2.0},
    {"prompt": "a soup is", "chosen": " good", "rejected": " good and cold", "margin": 1.0},
    {"prompt": "it", "chosen": " was not bad", "rejected": " is bad", "margin": 0.25},
]
LISTS = [
    {"text": [f"the film was<sep> {end}" for end in ("good", "very bad", "not bad", "long")], "scores": [3, 1, 3, 2]},
    {"text": ["we<sep> liked it", "we<sep> hated the soup"], "scores": [1, 0], "type": "apo"},
    {"text": ["a soup<sep> is warm", "a soup<sep> is cold", "a soup<sep> is warm"], "scores": [0.5, -1, 0.25]},
    {"text": ["I liked it", "we hated it"], "scores": [0, 1], "type": "hh"},
]
WEIGHTS = {"apo_loss_coeff": 0.6, "apo_sample_num": 2, "rm_kl_coeff": 1.5, "center_rewards_coefficient": 0.1}


def liking_good(count, seed=0):
    """Random responses, of which the one that says "good" more often is chosen."""
    random, words, rows = np.random.default_rng(seed), tiny.WORDS.split(), []
    while len(rows) < count:
        texts = [random.choice([*words, *["good"] * 8], random.integers(1, 8)).tolist() for _ in range(2)]
        worse, better = sorted(texts, key=lambda text: text.count("good"))
        if better.count("good") > worse.count("good"):
            prompt = str(random.choice(tiny.PROMPTS))
            rows.append({"prompt": prompt, "chosen": " " + " ".join(better), "rejected": " " + " ".join(worse)})
    return rows


def score_alone(model, tokenizer, text):
    ids = tokenizer.encode(text) + ([] if tokenizer.sep_token else [tokenizer.eos_token_id])
    own, model.config.pad_token_id = model.config.pad_token_id, None  # so that transformers reads the last position
    score = model(input_ids=torch.tensor([ids])).logits[0, 0]
    model.config.pad_token_id = own
    return score


def list_loss(model, tokenizer, rows, settings):
    terms = []
    for row in rows:
        scores = [score_alone(model, tokenizer, text.replace("<sep>", "")) for text in row["text"]]
        is_apo = row.get("type") == "apo"
        weight = settings["apo_loss_coeff"] / settings["apo_sample_num"] if is_apo else settings["rm_kl_coeff"]
        for (first, one), (second, other) in itertools.permutations(zip(row["scores"], scores, strict=True), 2):
            if first > second:
                ranking = weight * torch.log(1 + math.e ** (other - one))
                terms.append(ranking + settings["center_rewards_coefficient"] * (one + other) ** 2)
    return sum(terms) / len(terms)


def trl_loss(model_path, rows, centring, folder):
    """The model that TRL's RewardTrainer loads, and its loss on the rows as one batch."""
    from datasets import Dataset
    from trl import RewardConfig, RewardTrainer

    tokenizer = tiny.word_tokenizer()
    tokenizer.pad_token = "<unk>"  # TRL would pad with EOS, and so read the score one token early
    settings = RewardConfig(
        str(folder), use_cpu=True, bf16=False, gradient_checkpointing=False, center_rewards_coefficient=centring
    )
    trainer = RewardTrainer(model_path, settings, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)
    return trainer.model, trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset)))
