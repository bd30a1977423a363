"""Joining a Ray cluster, or starting a private one that never leaves the machine."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray

from cluster import ray_internals
from rloom.errors import UserError, first_line

LOOPBACK_ENVIRONMENT = {
    # Despite its name, this makes Ray take 127.0.0.1 as its address on Linux too.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
}
_OBJECT_STORE_BYTES = 2**30  # enough for tokens and scores; Ray would take 30% of the memory


@contextmanager
def connect(stores_weights: bool = False) -> Iterator[None]:
    """Use the caller's Ray, or the cluster of `RAY_ADDRESS` (which `ray job submit` sets), or else a private one.

    For a job that `stores_weights`, a private one gets an object store of Ray's usual size.
    """
    if not sys.stdout.isatty():
        os.environ.setdefault("RAY_COLOR_PREFIX", "0")  # for the lines that workers print
    if ray.is_initialized():
        yield
    elif address := os.environ.get("RAY_ADDRESS"):
        _join(address)
        try:
            yield
        finally:
            ray.shutdown()
    else:
        with private_ray(None if stores_weights else _OBJECT_STORE_BYTES):
            yield


def _join(address: str) -> None:
    if address.startswith(("http://", "https://")):
        raise UserError(
            f"RAY_ADDRESS is {address}, a dashboard, which takes jobs only through `ray job submit -- rloom ...`. "
            "Submit the job, or unset RAY_ADDRESS to run on this machine."
        )
    try:
        ray.init(address=address, logging_level=logging.WARNING)
    except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise UserError(
            f"Cannot join the Ray cluster at RAY_ADDRESS={address}: {first_line(error)} "
            "Start it, or unset RAY_ADDRESS to run on this machine."
        ) from None


@contextmanager
def private_ray(object_store_memory: int | None = _OBJECT_STORE_BYTES, **resources: Any) -> Iterator[None]:
    """Run a private Ray instance, on loopback, for as long as the block lasts."""
    with _environment(LOOPBACK_ENVIRONMENT), ray_internals.single_node_mode():
        with ray_internals.without_api_server():
            ray.init(
                address="local",
                include_dashboard=False,
                object_store_memory=object_store_memory,
                logging_level=logging.WARNING,
                **resources,
            )
        try:
            yield
        finally:
            ray.shutdown()


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    """Set these variables, and afterwards undo all changes to the environment, Ray's own too."""
    original = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - original.keys():
            del os.environ[name]
        os.environ.update(original)
