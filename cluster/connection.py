"""Joining a Ray cluster, or starting a private one that never leaves the machine."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import ray
from ray._private import ray_constants
from ray._private.node import Node

from rloom.errors import UserError, first_line

LOOPBACK_ENVIRONMENT = {
    # Despite its name, this makes Ray take 127.0.0.1 as its address on Linux too.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
}
_OBJECT_STORE_BYTES = 2**30  # only tokens and scores go through it; Ray would take 30% of the memory


@contextmanager
def connect() -> Iterator[None]:
    """Use the caller's Ray, or the cluster of `RAY_ADDRESS` (which `ray job submit` sets), or else a private one."""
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
        with private_ray():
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
def private_ray(**resources: Any) -> Iterator[None]:
    with (
        mock.patch.dict(os.environ, LOOPBACK_ENVIRONMENT),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),  # that variable, as Ray read it on import
    ):
        # Ray's API server asks the cloud metadata addresses which cloud it is on, even with the dashboard and usage
        # statistics off, and no setting stops it. A private Ray needs nothing from that process. Should Ray rename
        # the method, this fails rather than letting the look-up through.
        with mock.patch.object(Node, "start_api_server"):
            ray.init(
                address="local",
                include_dashboard=False,
                object_store_memory=_OBJECT_STORE_BYTES,
                logging_level=logging.WARNING,
                **resources,
            )
        try:
            yield
        finally:
            ray.shutdown()
