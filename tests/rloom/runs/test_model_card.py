import pytest
import yaml
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from jobs.rloo import CARD
from rloom.config.loading import load_config
from rloom.config.rloo import RlooConfig
from rloom.runs.model_card import merged_card, model_card

LEAST = {"model_name_or_path": "org/base", "reward_funcs": "a:b"}


def card_of(summary=(), **changes):
    config = load_config(RlooConfig, LEAST, changes)
    return ModelCard(model_card(CARD, config, config.model_name_or_path, dict(summary)))


def tokens_of(card):
    blocks = MarkdownIt().enable(["table", "strikethrough"]).parse(card.text)
    return [token for block in blocks for token in (block, *(block.children or ()))]


def test_it_has_base_data_settings_results_tags_and_links():
    places = {"wandb": "https://wandb.example/ann/runs/1f", "comet_ml": "1f"}
    card = card_of({"reward": 0.5, "trackers": places}, dataset_name=["org/data", "/b.csv"], use_peft=True, beta=0.25)
    assert card.data.to_dict() == {
        "library_name": "peft",
        "pipeline_tag": "text-generation",
        "tags": ["rloom", "rloo", "lora"],
        "base_model": "org/base",
        "datasets": ["org/data"],
    }
    tokens = tokens_of(card)
    [settings] = [yaml.safe_load(token.content) for token in tokens if token.type == "fence"]
    assert (settings["beta"], settings["lora_r"], settings["reward_funcs"]) == (0.25, 16, ["a:b"])
    assert [token.attrs["href"] for token in tokens if token.type == "link_open"] == [places["wandb"]]
    for line in ("| `reward` | 0.5 |", "- Data: `org/data`, `b.csv`", "- Comet: run `1f`"):
        assert line in card.text
    assert ModelCard(merged_card(str(card), "4bit")).data.library_name == "transformers"


@pytest.mark.parametrize(
    "text",
    [
        "<img src=x onerror=y>\n[a](b) ![c](d) **e** ~~f~~ https://g.example \\| h",
        "` ``` ````\n```\n# a\n---\nlicense: mit\n---\n`",
        "\x1b[2J\u202e: {a: b} &c *d",
    ],
)
def test_users_text_adds_nothing_to_its_markdown_or_its_yaml(text):
    def card_with(own):
        keys = ("run_name", "model_name_or_path", "dataset_name", "reward_model_name_or_path", "dataset_config")
        return card_of({"trackers": {"wandb": own}}, **dict.fromkeys(keys, own))

    card, plain = card_with(text), card_with("/plain.")
    assert [token.type for token in tokens_of(card)] == [token.type for token in tokens_of(plain)]
    assert card.data.to_dict() == plain.data.to_dict()
    [settings] = [yaml.safe_load(token.content) for token in tokens_of(card) if token.type == "fence"]
    assert settings["dataset_config"] == text
    assert not {"\x1b", "\u202e"} & set(str(card))


def test_it_shows_no_secret_no_server_and_no_local_folder():
    rewards = [{"name": "/private/r.py:judge", "kwargs": {"passphrase": "private"}}, {"url": "http://private/score"}]
    card = card_of(
        model_name_or_path="/private/sft/final",
        reward_model_name_or_path="/private/rm",
        dataset_name="https://me:private@host.example/rows.jsonl?token=private",
        reward_funcs=[*rewards, "http://private:8000/score"],
    )
    assert "private" not in str(card)
    assert "`sft/final`" in card.text and "r.py:judge" in card.text


def test_it_says_so_if_the_weights_are_not_the_last_steps():
    summary = {"steps": 9, "final_step": 4, "best_step": 4, "best_eval_reward": 0.75}
    assert "| `best_eval_reward` | 0.75 |" in card_of(summary).text
    assert "those of step 4" in card_of(summary).text
    assert "weights are" not in card_of(summary | {"final_step": 9}).text
