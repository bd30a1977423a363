"""Tokenizers with real chat templates, a tiny policy that calls tools by chance, and episodes without any policy."""

import json
import re
from pathlib import Path

import numpy as np
import torch
import trl
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from rloom.config.grpo import GrpoConfig
from rloom.config.loading import load_config
from rloom.episodes.setup import EpisodeSetup
from rloom.episodes.toolbox import Toolbox
from rloom.records import Example, Prompt
from rloom.rollout.tool_client import EpisodeRequest
from tests import tiny

TOOLS = str(Path(__file__).with_name("agent_tools.py"))
EOS = {"llama3_1": "<|eot_id|>", "glm4moe": "<|endoftext|>", "gptoss": "<|return|>"}
_MARKUP = re.compile(r"</?(?:think|tool_call|tool_response|arg_key|arg_value)>")


def template(name):
    return (Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")


def call(name, **arguments):
    """A call as Qwen writes it."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def byte_tokenizer(name, words=()):
    """A token for each byte and the template's control tokens. The `words` are tokens that no text is encoded to."""
    source, alphabet = template(name), bytes_to_unicode()
    pieces = [*alphabet.values(), *("".join(alphabet[byte] for byte in word.encode()) for word in words)]
    core = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    eos = EOS.get(name.removesuffix("_training"), "<|im_end|>")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token=eos, pad_token="<|pad|>", bos_token="<|bos|>")
    tokenizer.add_tokens(sorted(set(re.findall(r"<\|\w+\|>", source))), special_tokens=True)
    markup = () if words else sorted(set(_MARKUP.findall(source)))
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in markup])
    tokenizer.chat_template = source
    return tokenizer


def save_policy(folder, calls, width=32):
    """A policy whose turns are a few letters and `calls`, each of which is one token. Only a bias holds it to those."""
    tokenizer = byte_tokenizer("qwen2_5", calls)
    ids = {"eos_token_id": tokenizer.eos_token_id, "bos_token_id": None, "pad_token_id": tokenizer.pad_token_id}
    shape = {"hidden_size": width, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    torch.manual_seed(0)
    config = AutoConfig.for_model("phi", vocab_size=len(tokenizer), initializer_range=0.6 / width**0.5, **shape, **ids)
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        model.lm_head.bias.fill_(-25)
        model.lm_head.bias[tokenizer.convert_tokens_to_ids(list("abc"))] = 0
        model.lm_head.bias[256 : 256 + len(calls)] = np.log(5 / len(calls))
        model.lm_head.bias[tokenizer.eos_token_id] = 1.2
    return tiny.save(folder, model, tokenizer)


def rows(count):
    return [{"prompt": [{"role": "user", "content": f"Question {n}?"}], "number": n} for n in range(count)]


def episode_setup(folder, name="qwen2_5", stop_ids=(), **settings):
    """The setup of episodes under one of TRL's templates."""
    tokenizer = byte_tokenizer(name)
    tokenizer.save_pretrained(folder / name)
    base = {"model_name_or_path": "none", "reward_funcs": "a:b", "max_completion_length": 4096}
    config = load_config(GrpoConfig, base, settings)
    stops = [tokenizer.eos_token_id, *stop_ids]
    setup = EpisodeSetup.of(config, Toolbox.of(config), tokenizer, [(str(folder / name), None)], stops)
    return setup.for_prompts(4096, None)


class Player:
    """One episode, whose turns a test writes."""

    def __init__(self, runner, setup, key=(0, 0), **columns):
        self.runner, self.setup, self.key, self.chat = runner, setup, key, setup.chat()
        self.tokenizer = self.chat.tokenizer
        example = setup.toolbox.with_tools(Example("row", [{"role": "user", "content": "Hi."}], columns=columns))
        prompt = Prompt(0, example.prompt, np.empty(0, np.int32), columns, example.variables)
        self.prompt = Prompt(
            0, prompt.content, self.chat.prompt_ids(prompt, prompt.content, ""), columns, prompt.variables
        )
        self.completion = runner.submit(EpisodeRequest(key, self.prompt)).result()

    @property
    def episode(self):
        return self.completion.episode

    def submit(self, turn, ended=True):
        """Text gets the EOS token if it has `ended`, and ids are taken as they are."""
        if isinstance(turn, str):
            turn = self.tokenizer.encode(turn + self.tokenizer.eos_token * ended)
        completion = self.completion.extended(np.array(turn, np.int32), np.zeros(len(turn), np.float32), ended)
        prompt = Prompt(0, self.prompt.content, self.prompt.token_ids[:0], self.prompt.columns, self.prompt.variables)
        return self.runner.submit(EpisodeRequest(self.key, prompt, completion))

    def say(self, turn, ended=True):
        """Take a turn, and return the text of the transcript's last message."""
        self.completion = self.submit(turn, ended).result()
        return self.completion.messages[-1]["content"]
