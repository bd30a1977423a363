"""A classifier on its engine, scoring rows of texts in micro-batches. Training, evaluation and RLOO share this."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rloom.classifiers.module import Classifier
from rloom.classifiers.packing import pack_texts, shared_length
from rloom.classifiers.routing import choose_route
from rloom.records import RewardInput, TokenIds
from rloom.training import microbatches
from rloom.training.engine import Engine
from rloom.training.microbatches import Footprint, MicrobatchSplitter

Rows = Sequence[Sequence[RewardInput]]
# The texts of one row that go through the model together: all of them, unless they exceed the budget.
Piece = list[int]


@dataclass(frozen=True)
class Work:
    """Texts are numbered through all rows."""

    texts: list[RewardInput]
    twins: NDArray[np.int64]  # for each text, the first in its row with the same tokens; only that one is run
    microbatches: list[list[Piece]]  # this rank's
    split_rows: list[int]  # those in more than one piece


def first_output(logits: Tensor) -> Tensor:
    return logits[:, 0]


class HostedClassifier:
    def __init__(
        self,
        module: Classifier,
        engine: Engine,
        budget: int,
        longest: int,
        read_out: Callable[[Tensor], Tensor] = first_output,
    ) -> None:
        self.module, self._engine, self._budget, self._read_out = module, engine, budget, read_out
        self._splitter = MicrobatchSplitter[Piece](microbatches.halves)
        self.slow_route = choose_route(module, engine, longest, engine.ranks.device)

    def plan(self, rows: Rows) -> Work:
        texts = [text for row in rows for text in row]
        twins: list[int] = []
        pieces: list[Piece] = []
        split_rows = []
        for number, row in enumerate(rows):
            firsts: dict[bytes, int] = {}
            twins += [firsts.setdefault(text.identity(), at) for at, text in enumerate(row, len(twins))]
            distinct = list(firsts.values())
            runs = self._runs([texts[at].token_ids for at in distinct])
            pieces += [[distinct[index] for index in run] for run in runs]
            split_rows += [number] * (len(runs) > 1)
        footprints = [self._footprint([texts[at].token_ids for at in piece]) for piece in pieces]
        ranks = self._engine.ranks
        filling = microbatches.filling(self._budget, ranks.device.type)
        batches = microbatches.plan(footprints, filling, ranks.size, padded=not self.module.packs)[ranks.rank]
        return Work(texts, np.array(twins), [[pieces[index] for index in batch] for batch in batches], split_rows)

    def forward(self, work: Work, microbatch: list[Piece]) -> tuple[list[int], Tensor]:
        """The numbers of the micro-batch's texts, and their scores in double precision."""
        numbers, device = [at for piece in microbatch for at in piece], self._engine.ranks.device
        # A rank that has nothing left still runs a pass, to stay in step with the others. Its scores are dropped, but
        # a backward pass from the empty result reaches every parameter.
        pieces = [[work.texts[at] for at in piece] for piece in microbatch]
        pieces = pieces or [[min(work.texts, key=lambda text: len(text.token_ids))]]
        if self.module.packs:
            packed = pack_texts([[text.token_ids for text in piece] for piece in pieces], device, self.module.layers)
            logits = self._engine(batch=packed, device=device)
        else:
            logits = self._engine(batch=[text for piece in pieces for text in piece], device=device)
        return numbers, self._read_out(logits.double())[: len(numbers)]

    @torch.no_grad()
    def measure(self, rows: Rows) -> NDArray[np.float64]:
        """This rank's share of the texts' scores. The others hold 0, so shares add up."""
        work = self.plan(rows)
        scores = np.zeros(len(work.texts))

        def record(microbatch: list[Piece]) -> None:
            numbers, values = self.forward(work, microbatch)
            scores[numbers] = values.cpu().numpy()

        for microbatch in work.microbatches:
            self._splitter.run(microbatch, record, can_retry=self._engine.stage != 3)
        return scores[work.twins]

    def _runs(self, texts: list[TokenIds]) -> list[list[int]]:
        if not self.module.packs:
            return microbatches.runs_within([max(map(len, texts))] * len(texts), self._budget)
        shared = shared_length(texts)
        return microbatches.runs_within([len(text) - shared for text in texts], self._budget - shared)

    def _footprint(self, texts: list[TokenIds]) -> Footprint:
        if not self.module.packs:
            return Footprint(max(map(len, texts)), len(texts))
        return Footprint(sum(map(len, texts)) - shared_length(texts) * (len(texts) - 1))
