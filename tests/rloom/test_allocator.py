import os

import pytest
import torch

from rloom.allocator import can_limit_pinned_rounding, limit_pinned_rounding, without_expandable_segments

NEW, OLD, LIMIT = "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "pinned_max_cached_size_mb:16"


@pytest.fixture
def environment(monkeypatch):
    monkeypatch.setattr(os, "environ", variables := {})
    return variables


@pytest.mark.parametrize(
    ("version", "before", "after"),
    [
        ("2.13.0+cu130", {}, {NEW: LIMIT}),
        ("2.14.0a0+git1", {NEW: "expandable_segments:True"}, {NEW: f"expandable_segments:True,{LIMIT}"}),
        ("2.13.0", {OLD: "max_split_size_mb:64", NEW: "a:b"}, {OLD: f"max_split_size_mb:64,{LIMIT}", NEW: "a:b"}),
        ("2.13.0", {OLD: "pinned_max_cached_size_mb:512"}, {OLD: "pinned_max_cached_size_mb:512"}),
        ("2.11.0", {}, {}),
    ],
)
def test_the_limit_joins_the_settings_that_torch_reads_and_overrides_none(environment, version, before, after):
    environment |= before
    limit_pinned_rounding(version)
    assert {name: value for name, value in environment.items() if name.startswith("PYTORCH")} == after


def test_the_installed_torch_knows_the_setting_exactly_if_it_would_be_given_it():
    try:
        torch._C._accelerator_setAllocatorSettings(f"pinned_max_cached_size_mb:{2**20}")
    except (RuntimeError, ValueError):
        assert not can_limit_pinned_rounding(torch.__version__)
    else:
        assert can_limit_pinned_rounding(torch.__version__)


@pytest.mark.parametrize("expandable", [True, False])
def test_expandable_segments_are_switched_off_for_a_while_and_other_settings_kept(environment, monkeypatch, expandable):
    given = []
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", given.append)
    environment[OLD] = settings = f"max_split_size_mb:64,expandable_segments:{expandable}"
    with without_expandable_segments():
        assert given == ["max_split_size_mb:64,expandable_segments:False"] * expandable
    assert given[1:] == [settings] * expandable
