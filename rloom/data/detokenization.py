"""Turning a completion's tokens back into text."""

import numpy as np
from transformers import PreTrainedTokenizerBase

from rloom.records import Prompt, TokenIds

_CONTEXT_FOR_DECODING = 4


def decode_completion(tokenizer: PreTrainedTokenizerBase, prompt: Prompt, token_ids: TokenIds) -> str:
    """Decode a completion without special tokens, so that its text joins the prompt's correctly."""

    def decode(ids: TokenIds) -> str:
        return tokenizer.decode(ids.tolist(), skip_special_tokens=True, clean_up_tokenization_spaces=False)

    if isinstance(prompt.content, str) or prompt.content[-1]["role"] == "assistant":
        # Decoded alone, a SentencePiece completion loses its leading space and would fuse with the prompt's last word.
        context = prompt.token_ids[-_CONTEXT_FOR_DECODING:]
        before, together = decode(context), decode(np.concatenate([context, token_ids]))
        if together.startswith(before):
            return together[len(before) :]
    return decode(token_ids)
