"""Plants faults as each of their modules is imported. Every forked worker that has it on its path imports it."""

import os
from importlib.machinery import SourceFileLoader


def forget_the_prompt(tiles):
    own = tiles.spans
    tiles.spans = lambda rows: ([span] for row in own(rows) for span in row)


def flip_one_bit(transfer):
    own = transfer.Channel.receive

    def receive(self, tensors, size):
        for tensor in own(self, tensors, size):
            if tensor.nbytes > size / 2:
                tensor.view(transfer.torch.uint8)[12_345] ^= 1
            yield tensor

    transfer.Channel.receive = receive


def crash(sampler):
    sampler.Sampler.sample = lambda *_: os._exit(1)


FAULTS = {
    "rloom.models.tiles": forget_the_prompt,
    "cluster.transfer": flip_one_bit,
    "rloom.rollout.sampler": crash,
}
execute = SourceFileLoader.exec_module


def execute_and_plant(loader, module):
    execute(loader, module)
    if module.__name__ in FAULTS:
        FAULTS[module.__name__](module)


SourceFileLoader.exec_module = execute_and_plant
