"""Rows to fine-tune on, and TRL's loss on them."""

from tests import tiny

MARKED_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}{% if m.role == 'assistant' %}"
    "{% generation %} {{ m.content }}{{ eos_token }}{% endgeneration %}{% else %} {{ m.content }}{{ eos_token }}"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}assistant{% endif %}"
)


def chat(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


_PAIRS = [
    ("the film was", " good"),
    ("we", " liked the very long film but not the cold soup"),
    ("a cold soup is not", " bad"),
]
_PAIRS += [("it was", " warm and short and very good"), ("I", " hated it</s>")]
TEXTS = [{"prompt": prompt, "completion": completion} for prompt, completion in _PAIRS]
CHATS = [
    chat("the film", "was good"),
    chat("a soup", "is cold", "and the film", "very very long"),
    chat("we", "liked it"),
]
ROWS = {
    "texts": TEXTS,
    "plain": [{"text": prompt + completion} for prompt, completion in _PAIRS],
    "chat completions": [{"prompt": messages[:-1], "completion": messages[-1:]} for messages in CHATS],
    "messages": [{"messages": messages} for messages in CHATS],
}


def trl_loss(model_path, rows, folder, **settings):
    """The model that TRL's SFTTrainer loads, and its loss on the rows as one batch."""
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    tokenizer = tiny.word_tokenizer()
    tokenizer.pad_token, tokenizer.chat_template = "<unk>", MARKED_TEMPLATE
    settings.setdefault("assistant_only_loss", "messages" in rows[0])
    config = SFTConfig(str(folder), use_cpu=True, bf16=False, gradient_checkpointing=False, **settings)
    trainer = SFTTrainer(model_path, config, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)
    return trainer.model, trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset)))
