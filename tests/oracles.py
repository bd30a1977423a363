"""Independent answers: plain transformers, one sequence at a time."""

from functools import cache

import torch
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer


def token_logprobs(model, prompt, completion, temperature=1.0):
    ids = torch.tensor([[*map(int, prompt), *map(int, completion)]])
    logits = model(input_ids=ids).logits[0, len(prompt) - 1 : -1].float() / temperature
    return logits.log_softmax(-1).gather(1, ids[0, len(prompt) :, None]).squeeze(1)


def sequence_logprobs(model, groups, temperature=1.0):
    return torch.stack(
        [
            torch.stack(
                [token_logprobs(model, g.prompt.token_ids, c.token_ids, temperature).sum() for c in g.completions]
            )
            for g in groups
        ]
    )


def flat(tensors):
    return torch.cat([tensor.detach().double().flatten() for tensor in tensors])


def weights(model):
    return flat(parameter for _, parameter in sorted(model.named_parameters()))


def gradient(model):
    return flat(torch.zeros_like(p) if p.grad is None else p.grad for _, p in sorted(model.named_parameters()))


def relative_error(actual, expected):
    assert expected.norm() > 0
    return float((actual - expected).norm() / expected.norm())


def saved_shapes(folder):
    [file] = folder.glob("*.safetensors")
    return {name: tensor.shape for name, tensor in load_file(file).items()}


def saved(folder):
    [file] = folder.glob("*.safetensors")
    tensors = load_file(file)
    assert all(tensor.numel() for tensor in tensors.values())
    return flat(tensors[name] for name in sorted(tensors))


@torch.no_grad()
def reward(path, text):
    model, tokenizer = _reward_model(path)
    return model(**tokenizer(text, return_tensors="pt")).logits.item()


@cache
def _reward_model(path):
    return AutoModelForSequenceClassification.from_pretrained(path), AutoTokenizer.from_pretrained(path)


def sft_loss(model, samples):
    losses = [-token_logprobs(model, s.token_ids[:1], s.token_ids[1:])[s.loss_mask[1:].tolist()] for s in samples]
    return torch.cat(losses).mean()


def assert_takes_the_plain_step(trainer, samples, plain):
    """An SFT trainer's step of SGD at rate 1 is the gradient of `plain`, which has the same weights and names."""
    before, loss = weights(trainer.module.model), sft_loss(plain, samples)
    assert abs(trainer.train_step(samples)["loss"] / loss.item() - 1) < 1e-5
    loss.backward()
    assert relative_error(before - weights(trainer.module.model), gradient(plain)) < 1e-4


def length_at_stop_string(tokenizer, token_ids, strings):
    """The fewest of these tokens whose text holds one of the strings, or None."""
    texts = (tokenizer.decode(token_ids[:length]) for length in range(1, len(token_ids) + 1))
    return next((n for n, text in enumerate(texts, 1) if any(string in text for string in strings)), None)
