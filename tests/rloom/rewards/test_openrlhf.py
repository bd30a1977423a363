"""Reward servers that speak OpenRLHF's protocol."""

import pytest

from rloom.config.inference import EvaluateConfig, SampleConfig, ScoreConfig
from rloom.config.loading import load_config
from rloom.config.scoring import RewardService
from rloom.errors import RunError, UserError
from rloom.rewards.functions import RewardFunctions, TrainerState
from rloom.runs.fingerprint import fingerprint_of
from tests import manual, tiny
from tests.servers import serving

CHAT = [{"role": "user", "content": "the film"}]


def lengths(body):
    rewards = [len(query) for query in body["query"]]
    return {"rewards": rewards, "scores": rewards, "extra_logs": {"length": rewards, "note": "text"}}


def scored(server, prompt, texts, **settings):
    entry = RewardService(url=f"{server.url}/get_reward", protocol="openrlhf", **settings)
    group = tiny.group([1], [[3]] * len(texts), 0, prompt, texts, answer="4", level="easy")
    return RewardFunctions([entry], {"answer": True, "level": True}, 60, {}).call([0], [group], TrainerState(0, 1, 0))


def tokenizer_in(folder, template=tiny.CHAT_TEMPLATE):
    tokenizer = tiny.word_tokenizer()
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return {"tokenizer_name_or_path": str(folder)}


def test_it_gets_whole_texts_with_their_prompts_and_labels(tmp_path):
    with serving(lengths) as server:
        result = scored(server, "2+2=", ["4", "five"], **tokenizer_in(tmp_path))
    [request] = server.requests
    assert request.body == {"query": ["2+2=4</s>", "2+2=five</s>"], "prompts": ["2+2="] * 2, "labels": ["4", "4"]}
    assert (result.values[0].tolist(), list(result.metrics)) == ([[9, 12]], ["get_reward/length"])


def test_the_manual_shows_what_is_sent(tmp_path):
    with serving(lengths) as server:
        scored(server, "2 + 2 =", [" 4"], **tokenizer_in(tmp_path))
    assert server.requests[0].body == manual.json_blocks("rewards.md")[2]


def test_a_conversation_is_sent_under_the_chat_template(tmp_path):
    with serving(lengths) as server:
        scored(server, CHAT, [" was good"], label_column="level", **tokenizer_in(tmp_path))
    whole = [*CHAT, {"role": "assistant", "content": "was good"}]
    query = tiny.word_tokenizer(chat=True).apply_chat_template(whole, tokenize=False)
    assert server.requests[0].body == {"query": [query], "prompts": [query.partition(" was")[0]], "labels": ["easy"]}


def test_reasoning_that_the_template_opens_and_would_drop_is_sent_once(tmp_path):
    template = (
        "{% for m in messages %}[{{ m.role }}]{{ m.content.split('</think>')[-1] }}[end]\n{% endfor %}"
        "{% if add_generation_prompt %}[assistant]<think>\n{% endif %}"
    )
    with serving(lengths) as server:
        scored(server, CHAT, ["<think>\nhm</think>good", "hm</think>good"], **tokenizer_in(tmp_path, template))
    assert server.requests[0].body["query"] == ["[user]the film[end]\n[assistant]<think>\nhm</think>good[end]"] * 2


def test_one_number_is_taken_for_one_query_only():
    with serving(lambda body: {"rewards": len(body["query"][0])}) as server:
        assert scored(server, "q", ["a", "bb"], batch_size=1).values[0].tolist() == [[2, 3]]
        with pytest.raises(RunError, match="Set `batch_size: 1`"):
            scored(server, "q", ["a", "bb"])


def test_what_it_cannot_be_sent_is_refused():
    with serving(lengths) as server:
        with pytest.raises(UserError, match="Did you mean `level`"):
            scored(server, "q", ["a"], label_column="levl")
        with pytest.raises(RunError, match="`tokenizer_name_or_path` with a chat template"):
            scored(server, CHAT, ["a"])
    with pytest.raises(UserError, match="need `protocol: openrlhf`"):
        load_config(ScoreConfig, {"reward_funcs": [{"url": server.url, "label_column": "a"}]})


def test_the_tokenizer_is_the_policys_and_the_protocol_is_part_of_the_run():
    entry = {"url": "http://rewards.example", "protocol": "openrlhf"}
    for schema, policy in ((SampleConfig, {"model_name_or_path": "org/a"}), (EvaluateConfig, {"policies": "org/a"})):
        assert load_config(schema, policy, {"reward_funcs": [entry]}).reward_funcs[0].tokenizer_name_or_path == "org/a"
    plain, patient, other = (
        fingerprint_of(load_config(ScoreConfig, {"reward_funcs": [given]}))
        for given in (entry["url"], {"url": entry["url"], "retries": 9}, entry)
    )
    assert plain == patient != other
