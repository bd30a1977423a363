"""Driving a policy in this process, by the calls that its actor makes."""

import numpy as np

from rloom.records import TokenLogprobs


def train_step(policy, groups, scores, ref_logprobs=None, beta=0.1):
    policy.learner.forward_backward(groups, scores, ref_logprobs, scores.size, beta)
    return policy.learner.update()


def spread_over_tokens(groups, sums):
    """Log-probs that add up to these sums, and that differ from token to token."""

    def shares(length):
        return np.arange(1, length + 1) / (length * (length + 1) / 2)

    return TokenLogprobs(
        ((group.position, sample), (total * shares(len(completion.token_ids))).astype(np.float32))
        for group, row in zip(groups, sums, strict=True)
        for sample, (completion, total) in enumerate(zip(group.completions, row, strict=True))
    )
