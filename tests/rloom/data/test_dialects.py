"""A conversation gives the same tokens and the same loss mask, whatever its dialect and its container."""

import random
import re

import pytest
from datasets import Dataset

from rloom.algorithms.sft.dataset import DemonstrationEncoder, SetBuilder
from rloom.data.reader import Reader
from rloom.data.sources import dataset_part, open_source
from tests import dialects
from tests.dialects import CONTAINERS, DIALECTS

# With the most calls that each writes in one turn, and the key under which it reads reasoning.
TEMPLATES = {
    "qwen2_5": (2, None),
    "qwen3": (2, "reasoning_content"),
    "qwen3_5_think": (2, "reasoning_content"),
    "llama3_1": (1, None),
    "gptoss": (1, "thinking"),
    "glm4moe": (2, "reasoning_content"),
}


def encoded(tokenizer, parts):
    builder = SetBuilder(Reader.of_demonstrations({}), DemonstrationEncoder(tokenizer, None, {}), None, False, False)
    dataset = builder.build(parts, "rows")
    rows = [dataset.samples([number]) for number in range(len(dataset))]
    return [[(sample.token_ids.tolist(), sample.loss_mask.tolist()) for sample in row] for row in rows]


def conversations_for(template, count):
    generator = random.Random(template)
    return [dialects.random_conversation(generator, TEMPLATES[template][0]) for _ in range(count)]


@pytest.mark.slow
@pytest.mark.parametrize("template", TEMPLATES)
def test_every_dialect_in_every_container_gives_the_same_ids_and_mask(template, tmp_path):
    tokenizer, conversations = dialects.byte_tokenizer(template), conversations_for(template, 3)
    expected = encoded(tokenizer, [dataset_part(list(map(dialects.transformers_form, conversations)), "rows")])
    assert len(expected) == len(conversations)
    for dialect in DIALECTS:
        rows = list(map(dialect, conversations))
        assert encoded(tokenizer, [dataset_part(Dataset.from_list(rows), "rows")]) == expected, dialect.__name__
        for name, write in CONTAINERS.items():
            write(rows, path := tmp_path / f"{dialect.__name__}-{name}")
            assert encoded(tokenizer, open_source(str(path), None).splits["train"]) == expected, path.name


@pytest.mark.parametrize("template", TEMPLATES)
def test_the_text_is_the_templates_own_and_just_the_marked_turns_are_learned(template):
    tokenizer, (_, reasoning_key) = dialects.byte_tokenizer(template), TEMPLATES[template]
    conversations = conversations_for(template, 12)
    rows = encoded(tokenizer, [dataset_part(list(map(dialects.gemini, conversations)), "rows")])
    for conversation, samples in zip(conversations, rows, strict=True):
        plain = dialects.transformers_form(conversation, reasoning_key or "unread")
        whole = tokenizer.apply_chat_template(plain["messages"], tools=plain["tools"], tokenize=False)
        if template == "gptoss":  # it drops reasoning from the prompt once the answer is there
            asked = tokenizer.apply_chat_template(
                plain["messages"][:-1], tools=plain["tools"], tokenize=False, add_generation_prompt=True
            )
            last = conversation["turns"][-1]
            thought = f"<|channel|>analysis<|message|>{last['reasoning']}<|end|><|start|>assistant"
            whole = f"{asked}{thought * bool(last['reasoning'])}<|channel|>final<|message|>{last['text']}<|return|>"
        assert tokenizer.decode(samples[-1][0]) == whole

        learned = "".join(tokenizer.decode([i for i, on in zip(*sample, strict=True) if on]) for sample in samples)
        turns = [turn for turn in conversation["turns"] if turn.get("learned")]
        texts = [text for turn in turns for text in (turn["reasoning"] * bool(reasoning_key), turn["text"]) if text]
        assert re.findall(r"(?:LEARN|GIVEN)\d+", learned) == [text.split()[0] for text in texts]
        assert re.findall("|".join(dialects.TOOLS), learned) == [name for turn in turns for name, _ in turn["calls"]]
