import re
from dataclasses import replace

import pytest

from rloom.algorithms.sft.algorithm import prepare
from rloom.algorithms.sft.dataset import DemonstrationEncoder
from rloom.algorithms.sft.trainer import SftTrainer
from rloom.config.loading import load_config
from rloom.config.roles import Hardware, resolve_trained
from rloom.config.sft import SftConfig
from rloom.data.tokenization import PromptEncoder
from rloom.data.turns import Demonstration
from rloom.errors import UserError
from tests import demonstrations, oracles, tiny
from tests.demonstrations import MARKED_TEMPLATE, ROWS, TEXTS, chat
from tests.dialects import byte_tokenizer

ONE_STEP = {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "lr_scheduler_type": "constant", "max_grad_norm": 0}


@pytest.fixture
def prepared(files, tmp_path):
    def build(rows, template=None, **changes):
        if template:
            (tmp_path / "template.jinja").write_text(template)
            changes["chat_template_path"] = tmp_path / "template.jinja"
        setup, data = prepare(load_config(SftConfig, {"model_name_or_path": files.policy}, ONE_STEP, changes), rows)
        return replace(setup, config=resolve_trained(setup.config, "policy", Hardware(1))), data

    return build


@pytest.fixture
def learned(prepared):
    """Each sample as text, with what is learned in capitals."""

    def show(rows, template=None, **changes):
        _, data = prepared(rows, template, **changes)
        words = [
            zip(data.tokenizer.convert_ids_to_tokens(sample.token_ids.tolist()), sample.loss_mask, strict=True)
            for sample in data.train.samples(slice(None))
        ]
        return [
            " ".join(word.upper() if counts else word for word, counts in own).replace("\u2581", "") for own in words
        ]

    return show


def assert_takes_trls_step(setup, data, ranks, model, loss):
    trainer = SftTrainer(setup, ranks)
    before = oracles.weights(trainer.module.model)
    assert trainer.train_step(data.train.samples(slice(None)))["loss"] == pytest.approx(loss.item(), rel=1e-5)
    loss.backward()
    assert oracles.relative_error(before - oracles.weights(trainer.module.model), oracles.gradient(model)) < 1e-4
    return trainer


@pytest.mark.parametrize(
    ("layout", "template"),
    [*((layout, MARKED_TEMPLATE) for layout in ROWS), ("messages", tiny.CHAT_TEMPLATE)],
    ids=[*ROWS, "messages without markers"],
)
@pytest.mark.parametrize("budget", [4096, 9])
def test_loss_and_gradient_are_trls(prepared, files, alone, tmp_path, layout, template, budget):
    setup, data = prepared(ROWS[layout], template, max_tokens_per_microbatch=budget)
    trainer = assert_takes_trls_step(setup, data, alone, *demonstrations.trl_loss(files.policy, ROWS[layout], tmp_path))
    assert trainer.fallback_reason is None


@pytest.mark.parametrize(
    ("layout", "assistant_only"),
    [("texts", False), ("chat completions", False), ("chat completions", True), ("messages", False)],
)
def test_a_wider_loss_mask_is_trls(prepared, files, alone, tmp_path, layout, assistant_only):
    mask = {"completion_only_loss": False, "assistant_only_loss": assistant_only}
    setup, data = prepared(ROWS[layout], MARKED_TEMPLATE, **mask)
    assert_takes_trls_step(setup, data, alone, *demonstrations.trl_loss(files.policy, ROWS[layout], tmp_path, **mask))


def test_truncation_is_trls(prepared, files, alone, tmp_path):
    setup, data = prepared(TEXTS, max_length=5)
    assert data.row_summary() == {"rows_read": 5, "rows_used": 4, "rows_skipped": {"too_long": 1}, "rows_truncated": 3}
    assert_takes_trls_step(setup, data, alone, *demonstrations.trl_loss(files.policy, TEXTS, tmp_path, max_length=5))


@pytest.mark.parametrize("architecture", ["nemotron", "bloom"])
def test_a_model_that_cannot_be_packed_takes_the_same_step(prepared, alone, tmp_path, architecture):
    path = tiny.save(tmp_path / "model", tiny.causal(architecture), tiny.word_tokenizer())
    setup, data = prepared(TEXTS, model_name_or_path=path)
    assert assert_takes_trls_step(setup, data, alone, *demonstrations.trl_loss(path, TEXTS, tmp_path)).fallback_reason


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "we", "label": " liked it"}, "<s> we LIKED IT </S>"),
        ({"prompt": "we", "completion": " liked", "reward": 1.0, "ended": False}, "<s> we LIKED"),
        ({"text": "we hated", "label": 0, "score": 1.5}, "<s> WE HATED </S>"),
        ({"question": "we", "answer": "4", "solution": " liked", "label": 0}, "<s> we LIKED </S>"),
        ({"prompt": chat("we"), "completion": chat("we", "liked")}, "<s> user we </s> assistant LIKED </S>"),
        ({"question": "we", "answer": " liked it"}, "<s> we LIKED IT </S>"),
        ({"prompt": "we", "chosen": " liked", "rejected": " hated"}, "<s> we LIKED </S>"),
        ({"prompt": "we", "response_0": " hated", "response_1": " liked", "label": 1}, "<s> we LIKED </S>"),
        ({"prompt": chat("we"), "completion": "liked"}, "<s> user we </s> assistant LIKED </S>"),
        ({"prompt": chat("we"), "completion": "liked", "ended": False}, "<s> user we </s> assistant LIKED"),
        ({"prompt": chat("we", "liked"), "completion": " it"}, "<s> user we </s> assistant liked IT </S>"),
        ({"instruction": "we", "input": "", "output": "liked"}, "<s> user we </s> assistant LIKED </S>"),
        ({"messages": chat("we", "liked", "it"), "answer": "4"}, "<s> user we </s> assistant LIKED </S>"),
        (
            {"conversations": [{"from": "human", "value": "we"}, {"from": "gpt", "value": "liked"}]},
            "<s> user we </s> assistant LIKED </S>",
        ),
        (
            {"prompt": chat("a", "good", "film"), "completion": "is"},
            "<s> user a </s> assistant good </s> user film </s> assistant IS </S>",
        ),
        (
            {"messages": chat("a", "good", "film", "is")},
            "<s> user a </s> assistant GOOD </S> user film </s> assistant IS </S>",
        ),
    ],
)
def test_only_the_answers_are_learned(learned, row, expected):
    assert learned([row], tiny.CHAT_TEMPLATE) == [expected]


def test_without_a_template_each_answer_follows_the_prompt_that_sampling_gives(learned):
    assert learned([{"messages": chat("the film", "was good")}]) == ["<s> the film WAS GOOD </S>"]
    first, second = learned([{"messages": chat("a", "good", "film", "is")}])
    assert (first, second[-7:]) == ("<s> a GOOD </S>", "IS </S>")
    assert "GOOD" not in second


def test_the_prompt_template_is_context(learned):
    assert learned([{"prompt": "film", "completion": " good"}], prompt_template="the {} was") == [
        "<s> the film was GOOD </S>"
    ]


@pytest.mark.parametrize(
    "name",
    [
        "llama3_2",
        "qwen2_5",
        "qwen3",
        "qwen3_training",
        "qwen3_thinking_2507",
        "gemma3",
        "mistral",
        "mistral_v2",
        "phi3",
        "gptoss",
        "deepseek_r1_distill",
        "smollm2",
        "cohere2",
    ],
)
def test_under_real_templates_each_answer_is_learned_once_and_no_question_is(name):
    tokenizer = byte_tokenizer(name)
    messages = [{"role": "system", "content": "RULES"}, *chat("ASK1", "SAY1", "ASK2", "SAY2")]
    row = Demonstration("row", messages[:-1], messages[-1:], whole_conversation=True)
    samples = DemonstrationEncoder(tokenizer, None, {}).encode(row).samples
    text = "|".join(tokenizer.decode(sample.token_ids[sample.loss_mask]) for sample in samples)
    assert [text.count(word) for word in ("SAY1", "SAY2", "ASK", "RULES")] == [1, 1, 0, 0]
    asked = PromptEncoder(tokenizer).render(messages[:-1])
    assert tokenizer.decode(samples[-1].token_ids).startswith(asked[: asked.index("ASK2")])


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "deepseekv3", "qwen3", "olmo3_think", "nemotron_3_nano"])
def test_reasoning_is_learned_once_and_a_sample_as_it_was_drawn(name):
    tokenizer = byte_tokenizer(name)
    encoder, asked = DemonstrationEncoder(tokenizer, None, {}), PromptEncoder(tokenizer).render(chat("ASK"))
    answer = "<think>\nREASON\n</think>\n\nSAY"
    [sample] = encoder.encode(Demonstration("row", chat("ASK"), chat("ASK", answer)[1:])).samples
    assert tokenizer.decode(sample.token_ids).count("<think>") == 1
    assert re.search("(?s)REASON.*</think>.*SAY.", tokenizer.decode(sample.token_ids[sample.loss_mask]))

    drawn = answer.removeprefix("<think>\n") if "<think>" in asked[-9:] else answer
    [whole], [cut] = (
        encoder.encode(Demonstration("row", chat("ASK"), text, ended=ended)).samples
        for text, ended in ((drawn, True), (drawn[:14], False))
    )
    assert tokenizer.decode(whole.token_ids).startswith(asked + drawn)
    assert tokenizer.decode(cut.token_ids) == asked + drawn[:14]


@pytest.mark.parametrize("template", [tiny.CHAT_TEMPLATE, MARKED_TEMPLATE], ids=["unmarked", "marked"])
def test_a_blank_or_weightless_turn_is_only_context(learned, template):
    messages = chat("a", "bad", "film", "good", "soup", "")
    messages[1]["weight"] = 0
    assert learned([{"messages": messages}], template) == [
        "<s> user a </s> assistant bad </s> user film </s> assistant GOOD </S>"
    ]


@pytest.mark.parametrize("template", [None, tiny.CHAT_TEMPLATE, MARKED_TEMPLATE], ids=["none", "unmarked", "marked"])
def test_a_tool_call_that_the_template_drops_is_not_learned_as_silence(prepared, template):
    call = {"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": {}}}]}
    with pytest.raises(UserError, match="does not write `tool_calls`"):
        prepared([{"messages": [*chat("we"), call]}], template)


def test_a_rows_tools_reach_the_template(learned):
    template = "{% for tool in tools or [] %}{{ tool.name }} {% endfor %}" + tiny.CHAT_TEMPLATE.removeprefix(
        "{{ bos_token }}"
    )
    assert learned([{"messages": chat("we", "liked"), "tools": '[{"name": "soup"}]'}], template)[0].startswith(
        "<s> soup user"
    )


def test_rows_that_teach_nothing_or_the_wrong_thing_are_counted(prepared):
    rows = [
        {"prompt": "we", "completion": text, "label": good}
        for text, good in ((" liked", True), (" hated", False), (" ", True))
    ]
    _, data = prepared([*rows, {"prompt": "we", "completion": 3}], skip_bad_rows=True)
    assert data.row_summary()["rows_skipped"] == {"labelled_bad": 1, "empty_response": 1, "bad_row": 1}


@pytest.mark.parametrize(
    ("rows", "changes", "message"),
    [
        ([{"prompt": "we"}], {}, "fit no layout"),
        ([{"prompt": "we", "label": 1}], {}, "row 0: `label` must be text"),
        ([{"messages": chat("we")}], {}, "no turn whose role is `assistant`"),
        (TEXTS, {"max_length": 2}, "5 too_long skipped. Raise `max_length`"),
        (TEXTS[:1], {"max_length": 5, "overlong": "skip"}, "1 too_long"),
    ],
)
def test_data_that_cannot_be_learned_is_refused(prepared, rows, changes, message):
    with pytest.raises(UserError, match=message):
        prepared(rows, **changes)


def test_a_token_across_the_join_and_a_template_that_never_stops_are_warned_of(prepared, caplog):
    prepared([{"prompt": "we ", "completion": "liked"}])
    assert "a space at the prompt's end" in caplog.text
    prepared(ROWS["messages"], MARKED_TEMPLATE.replace("{{ eos_token }}{% endgeneration %}", "{% endgeneration %}</s>"))
    assert "may not learn to end" in caplog.text
