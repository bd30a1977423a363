import pytest

from jobs.sample import RejectionSampling
from rloom.algorithms.rl.setup import prepare
from rloom.config.inference import SampleConfig
from rloom.config.loading import load_config
from rloom.config.rloo import RlooConfig
from rloom.errors import UserError
from tests import tiny


@pytest.mark.parametrize(("changes", "warns"), [({"top_k": 5}, True), ({"top_p": 0.9}, True), ({}, False)])
def test_truncated_sampling_warns_that_kl_can_go_negative(setup_of, caplog, changes, warns):
    setup_of(**changes)
    assert ("no longer follow the policy" in caplog.text and "KL can go negative" in caplog.text) == warns


@pytest.mark.parametrize(
    ("changes", "own_workers", "shared"),
    [
        ({}, True, False),
        ({"beta": 0}, False, False),
        ({"use_peft": True}, False, True),
        ({"use_peft": True, "reference.workers": 1}, True, False),
    ],
)
def test_the_reference_has_workers_only_if_it_needs_them(setup_of, changes, own_workers, shared):
    setup = setup_of(**changes)
    assert (setup.reference is not None, setup.shares_reference) == (own_workers, shared)


def test_the_stop_ids_include_those_of_the_generation_config(setup_of, tmp_path):
    model = tiny.causal()
    model.generation_config.eos_token_id = [2, 7]
    assert setup_of(model_name_or_path=tiny.save(tmp_path, model, tiny.word_tokenizer())).stop_ids == (2, 7)


def test_a_chat_template_can_come_from_a_file_and_take_variables(setup_of, tmp_path):
    (tmp_path / "t.jinja").write_text("{{ messages[0].content }}{{ ' very' * n }}")
    rows = tiny.write_jsonl(tmp_path / "chat.jsonl", [{"prompt": [{"role": "user", "content": "we"}]}])
    setup = setup_of(dataset_name=rows, chat_template_path=tmp_path / "t.jinja", chat_template_kwargs={"n": 5})
    assert setup.longest_sequence == 1 + 1 + 5 + 8


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"eval_reward_funcs": "a:b"}, "`eval_reward_funcs` names a held-out reward, but there are no"),
        ({"eval_reward_funcs": "a:b", "eval_steps": 0}, "`eval_steps` is 0"),
        ({"eval_reward_funcs": "nowhere.py:b", "eval_steps": 1}, "`eval_reward_funcs`: there is no file"),
        ({"eval_reward_funcs": "http://me:secret@localhost/", "eval_steps": 1}, "URL in `eval_reward_funcs`"),
        ({"eval_reward_label": "good"}, "needs `eval_reward_model_name_or_path`"),
        ({"target_kl": 6, "beta": 0}, "`target_kl` scales `beta`, which is 0"),
        ({"early_stopping_patience": 2}, "Set `eval_steps`"),
        ({"early_stopping_patience": 2, "eval_steps": 1, "save_strategy": "no"}, "`save_strategy` is no"),
        ({"early_stopping_threshold": 0.1}, "needs `early_stopping_patience`"),
    ],
)
def test_a_watch_that_cannot_work_is_refused(setup_of, changes, message):
    with pytest.raises(UserError, match=message):
        setup_of(**changes)


def test_a_judge_model_has_its_own_label_and_input(setup_of, tmp_path):
    model = tiny.save(tmp_path, tiny.classifier(num_labels=2), tiny.encoder_tokenizer())
    judged = {"eval_reward_model_name_or_path": model, "eval_steps": 1, "eval_reward_input": "pair"}
    with pytest.raises(UserError, match="Set `eval_reward_label`"):
        setup_of(**judged)
    setup = setup_of(**judged, eval_reward_label=1)
    read = [(own.label, own.format.style) for own in (setup.reward_model, setup.eval_reward_model)]
    assert read == [(None, "concat"), (1, "pair")]


def test_a_judge_model_has_its_own_limit_and_ending(setup_of, files):
    own = {"eval_reward_max_length": 9, "eval_reward_append_eos": True}
    setup = setup_of(eval_reward_model_name_or_path=files.reward, eval_steps=1, **own)
    read = [(own.format.max_length, own.format.eos) for own in (setup.reward_model, setup.eval_reward_model)]
    assert read == [(64, "never"), (9, "if_ended")]


def test_held_out_prompts_over_the_limit_are_counted(base):
    config = load_config(RlooConfig, base, {"eval_dataset_name": base["dataset_name"], "max_eval_prompts": 2})
    row_summary = prepare(config)[1].held_out.row_summary()
    assert row_summary == {"rows_read": 5, "rows_used": 2, "rows_skipped": {"over_max_eval_prompts": 3}}


def test_lora_settings_without_use_peft_are_pointed_out(setup_of, caplog):
    setup_of(lora_r=4)
    assert "`lora_r` has no effect" in caplog.text


def test_a_column_that_only_the_held_out_data_has_is_marked(setup_of, tmp_path):
    held_out = tiny.write_jsonl(tmp_path / "eval.jsonl", [{"prompt": "we", "answer": 1}])
    assert setup_of(eval_dataset_name=held_out).columns == {"answer": False}


@pytest.mark.parametrize(("max_length", "warns"), [(None, True), (12, False)])
def test_sequences_that_switch_long_rope_for_their_whole_batch_are_warned_of(
    setup_of, tmp_path, caplog, max_length, warns
):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 12, "factor": 2.0}
    model = tiny.causal(rope_parameters=rope | {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4})
    setup_of(model_name_or_path=tiny.save(tmp_path, model, tiny.word_tokenizer()), max_length=max_length)
    assert ("Set `max_length: 12`" in caplog.text) == warns


def test_a_rows_tools_and_variables_reach_the_chat_template_as_they_do_in_the_sample_job(tmp_path):
    tokenizer = tiny.word_tokenizer()
    tokenizer.chat_template = (
        "{{ mood }} {% for tool in tools or [] %}{{ tool.name }} {% endfor %}" + tiny.CHAT_TEMPLATE
    )
    shared = {"model_name_or_path": tiny.save(tmp_path, tiny.causal(), tokenizer), "reward_funcs": [len_reward]}
    shared |= {"chat_template_kwargs": {"mood": "cold"}, "max_completion_length": 8}
    chat = [{"role": "user", "content": "the film"}]
    rows = [{"prompt": chat, "tools": [{"name": "soup"}], "chat_template_kwargs": {"mood": "warm"}}, {"prompt": chat}]

    prompts = prepare(load_config(RlooConfig, shared), rows)[1].train.prompts
    texts = [tokenizer.decode(prompt.token_ids.tolist(), skip_special_tokens=True).split() for prompt in prompts]
    assert [text[:2] for text in texts] == [["warm", "soup"], ["cold", "user"]]
    assert prompts[0].columns["tools"] == [{"name": "soup"}]  # reward functions still get them
    items = RejectionSampling(load_config(SampleConfig, shared), rows).data.items
    assert [item.prompt(0).token_ids.tolist() for item in items] == [prompt.token_ids.tolist() for prompt in prompts]


def len_reward(completions):
    return list(map(len, completions))


def test_an_unknown_loss_is_refused_with_the_known_ones(setup_of):
    with pytest.raises(UserError, match="`loss_type` is 'ppo', and the losses are: rloo"):
        setup_of(loss_type="ppo")
