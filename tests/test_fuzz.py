"""Keeps the fuzzer's targets in step with the code. It needs neither atheris nor a sanitizer."""

import importlib

import pytest

from fuzz.targets import NAMES


@pytest.mark.parametrize("name", NAMES)
def test_a_target_passes_on_its_seeds_whole_and_cut_short(name):
    target = importlib.import_module(f"fuzz.targets.{name}")
    seeds = target.seeds()
    assert seeds and all(len(seed) <= target.MAX_LENGTH for seed in seeds)
    assert all(isinstance(word, bytes) and word for word in target.WORDS)
    for seed in seeds:
        for size in (len(seed), len(seed) - 1, len(seed) // 2, 1, 0):
            target.run(seed[:size])
