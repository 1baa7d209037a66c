import random

import pytest
import torch

from promptlab.core.batching import collate_sequences, get_batch_limits, get_padded_length, split_by_token_count

CPU = torch.device("cpu")
GIB = 2**30


@pytest.mark.parametrize("seed", range(20))
def test_micro_batches_cover_every_sequence_within_the_limit(seed):
    lengths = random.Random(seed).choices(range(1, 40), k=15)
    batches = [lengths[indices] for indices in split_by_token_count(lengths, 30)]
    assert sum(batches, []) == lengths
    assert all(len(batch) == 1 or len(batch) * max(batch) <= 30 for batch in batches)


def test_token_id_0_is_not_padding():
    batch = collate_sequences([[0, 5], [0]], length=3)
    assert batch["attention_mask"].tolist() == [[True, True, False], [True, False, False]]


def test_a_cpu_gets_no_extra_padding():
    assert get_padded_length(33, CPU, 500) == 33


def test_static_shapes_are_few_and_never_truncate(static_shapes):
    padded_lengths = {length: get_padded_length(length, CPU, 200) for length in range(1, 201)}
    assert all(padded >= length for length, padded in padded_lengths.items())
    assert set(padded_lengths.values()) == {32, 48, 64, 96, 128, 192, 200}


@pytest.mark.parametrize(("other_gib", "fraction", "usable_gib"), [(0, 1.0, 14), (10, 1.0, 4), (0, 0.5, 6)])
def test_another_processs_gpu_memory_is_not_counted_as_free(monkeypatch, other_gib, fraction, usable_gib):
    """This process has reserved 3 of 16 GiB, and its tensors take 2 of those."""
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: ((13 - other_gib) * GIB, 16 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 3 * GIB)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 2 * GIB)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: fraction)
    assert get_batch_limits(torch.device("cuda:0")).cache_bytes == usable_gib * GIB // 2
