"""The bytes of checkpoints that this process has moved. The system does not count those that go through a socket."""

_total = 0


def count(size: int) -> None:
    global _total
    _total += size


def total() -> int:
    return _total
