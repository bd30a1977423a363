"""Saving an engine's trained state to a shard, and restoring it from a checkpoint of any layout."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import torch
from torch import Tensor

from rloom.checkpoints.folder import Checkpoint
from rloom.checkpoints.shards import WEIGHT, Counts, Index, Piece, Shapes, Shard, Stored
from rloom.engine.engine import MOMENTS, TrainingEngine, adam_step, start_moments
from rloom.engine.zero import full_shape

_READERS = 8  # an object store is slow to answer each request


def snapshot(engine: TrainingEngine) -> Shard:
    """Copy this rank's share of the state, as of the last update, to the host. It needs no other rank."""
    masters, ranks, pieces = engine.masters(), engine.ranks, []
    counts = Counts(engine.updates, adam_step(engine.optimizer))
    for master in masters:
        tensors = {WEIGHT: master.weights}
        if counts.adam_step:
            tensors |= {kind: engine.optimizer.state[master.weights][kind] for kind in MOMENTS}
        # At stage 0 every rank has everything.
        spans = [span.share(ranks.rank, ranks.size) for span in master.spans] if engine.stage == 0 else master.spans
        pieces += [
            Piece(kind, span.name, span.start, span.within(tensor).to("cpu", copy=True).numpy())
            for kind, tensor in tensors.items()
            for span in spans
        ]
    return Shard(counts, _shapes(engine), pieces)


def restore(engine: TrainingEngine, checkpoint: Checkpoint) -> None:
    """Load a checkpoint's weights and optimizer state. All ranks call this together, before any backward pass.

    It reads ranges, so `faults_in` must verify the checksums.
    """
    if engine.updates:
        raise RuntimeError("A checkpoint can be restored only into an engine that has not trained.")
    _load(engine, checkpoint, with_moments=True)


def restore_weights(engine: TrainingEngine, checkpoint: Checkpoint) -> None:
    """Load only the weights into an engine that has finished training, to export them. All ranks call it together."""
    _load(engine, checkpoint, with_moments=False)


def _load(engine: TrainingEngine, checkpoint: Checkpoint, with_moments: bool) -> None:
    with ThreadPoolExecutor(_READERS) as readers:
        index = Index(checkpoint, readers)
        index.check(_shapes(engine), (WEIGHT, *MOMENTS) if index.counts.adam_step else (WEIGHT,))
        wanted = _wanted(engine, index, with_moments)
        while batch := dict(islice(wanted, 2 * _READERS)):
            # The copies are made in this thread, on the stream that the engine works on.
            for target, values in zip(batch.values(), readers.map(Stored.read, batch), strict=True):
                target.copy_(torch.from_numpy(values))
    engine.resume(index.counts.updates)


def _wanted(engine: TrainingEngine, index: Index, with_moments: bool) -> Iterator[tuple[Stored, Tensor]]:
    """Yield what this rank has to read, each part with the view that it goes into."""
    for master in engine.masters():
        moments = start_moments(engine.optimizer, master.weights, index.counts.adam_step) if with_moments else {}
        for kind, tensor in {WEIGHT: master.weights, **moments}.items():
            for span in master.spans:
                for part in index.locate(kind, span.name, span.start, span.stop):
                    yield part, span.within(tensor)[part.start - span.start : part.stop - span.start]


def _shapes(engine: TrainingEngine) -> Shapes:
    return {name: full_shape(parameter) for name, parameter in engine.trained.items()}
