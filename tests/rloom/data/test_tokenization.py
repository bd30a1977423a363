import numpy as np
import pytest

from rloom.data.detokenization import decode_completion
from rloom.data.tokenization import PromptEncoder, load_tokenizer, stop_ids
from rloom.errors import UserError
from rloom.records import Prompt
from tests import tiny

USER, ASSISTANT = {"role": "user", "content": "we"}, {"role": "assistant", "content": "it"}


@pytest.mark.parametrize("content", ["we", "<s>we", [USER]], ids=str)
@pytest.mark.parametrize("template", [None, tiny.CHAT_TEMPLATE, "{{ messages[0].content }}"])
def test_a_tokenizer_that_adds_bos_gives_exactly_one(content, template):
    tokenizer = tiny.word_tokenizer()
    tokenizer.chat_template = template
    encoder = PromptEncoder(tokenizer)
    [ids] = encoder.encode([encoder.render(content)])
    assert np.flatnonzero(ids == tiny.BOS).tolist() == [0]


def test_a_tokenizer_that_adds_no_bos_gets_none():
    assert tiny.BOS not in PromptEncoder(tiny.word_tokenizer(adds_bos=False)).encode(["we"])[0]


def test_a_model_without_a_chat_template_gets_plain_text():
    encoder = PromptEncoder(tiny.word_tokenizer())
    assert encoder.render([USER]) == "we"
    assert encoder.render([USER, ASSISTANT, USER]) == "User: we\n\nAssistant: it\n\nUser: we\n\nAssistant:"
    assert encoder.render([USER, ASSISTANT]) == "User: we\n\nAssistant: it"


def test_templates_leave_the_users_braces_alone():
    encoder = PromptEncoder(tiny.word_tokenizer(chat=True), "{a} {} !")
    assert encoder.render("{} {{ 1 }}") == "{a} {} {{ 1 }} !"
    assert encoder.render([USER]) == "<s>user {a} we !</s>assistant"


def test_a_plain_completion_keeps_the_space_that_joins_it_to_its_prompt():
    tokenizer = tiny.word_tokenizer()
    prompt, completion = np.array(tokenizer.encode("the film")), np.array(tokenizer.encode("was good</s>")[1:])
    assert decode_completion(tokenizer, Prompt(0, "the film", prompt), completion) == " was good"
    assert decode_completion(tokenizer, Prompt(0, [USER], prompt), completion) == "was good"


def test_eos_stands_for_every_end_that_the_model_or_its_template_declares():
    tokenizer = tiny.word_tokenizer()
    tokenizer.add_tokens(["<end>"], special_tokens=True)
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<end>{% endfor %}"
    assert stop_ids(tokenizer, ["eos"], [2, 7], conversational=True) == (2, 7, len(tokenizer) - 1)
    assert stop_ids(tokenizer, ["the"], [2, 7], conversational=False) == (3,)
    with pytest.raises(UserError, match="not one token"):
        stop_ids(tokenizer, ["the film"], None, conversational=False)


@pytest.mark.parametrize("architecture", ["gpt2", "gpt_neox", "llama", "qwen2", "bert"])
def test_a_model_saved_without_its_tokenizer_is_not_given_an_empty_one(tmp_path, architecture):
    with pytest.raises(UserError, match="Cannot load a tokenizer"):
        load_tokenizer([(tiny.save(tmp_path, tiny.classifier(architecture)), None)], False)
