"""Driving a policy in this process, by the calls that its actor makes."""

import numpy as np

from rloom.algorithms.rl.batch import dispatch
from rloom.records import TokenLogprobs
from rloom.rewards.functions import ScoredGroups, Scores


def forward_backward(policy, groups, scores, ref_logprobs=None, beta=0.1):
    part = ScoredGroups(groups, Scores(scores, {}), ref_logprobs)
    batch, shares = dispatch([part], beta, policy.objective, policy.runner.dispatcher)
    policy.learner.forward_backward(batch, shares[policy.engine.ranks.rank])


def train_step(policy, groups, scores, ref_logprobs=None, beta=0.1):
    forward_backward(policy, groups, scores, ref_logprobs, beta)
    return policy.learner.update()


def logprobs_of(model, groups, **options):
    """This rank's share of a policy's or a reference's log-probs."""
    return model.logprobs(model.runner.microbatches(groups), **options)


def spread_over_tokens(groups, sums):
    """Log-probs that add up to these sums, and that differ from token to token."""

    def shares(length):
        return np.arange(1, length + 1) / (length * (length + 1) / 2)

    return TokenLogprobs(
        ((group.position, sample), (total * shares(len(completion.token_ids))).astype(np.float32))
        for group, row in zip(groups, sums, strict=True)
        for sample, (completion, total) in enumerate(zip(group.completions, row, strict=True))
    )
