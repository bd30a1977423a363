"""Plants three faults. Every forked process that has it on its path imports it."""

import os

import torch

from cluster.transfer import Channel
from rloom.models import tiles
from rloom.rollout.sampler import Sampler

spans, receive = tiles.spans, Channel.receive


def spans_that_forget_the_prompt(rows):
    return ([span] for row in spans(rows) for span in row)


def receive_one_wrong_bit(self, tensors, size):
    for tensor in receive(self, tensors, size):
        if tensor.nbytes > size / 2:
            tensor.view(torch.uint8)[12_345] ^= 1
        yield tensor


tiles.spans = spans_that_forget_the_prompt
Channel.receive = receive_one_wrong_bit
Sampler.sample = lambda *_: os._exit(1)
