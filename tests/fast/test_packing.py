import random

import pytest

from promptlab.fast.packing import pack_shared_prefixes


@pytest.mark.parametrize("seed", range(20))
def test_each_distinct_prefix_is_packed_once_and_every_sequence_can_be_recovered(seed):
    rng = random.Random(seed)
    sequences = [rng.choices(range(2), k=rng.randint(1, 6)) for _ in range(8)]
    groups = [rng.choice([0, 1, (0,), (1.0, 0.0)]) for _ in sequences]
    batch = pack_shared_prefixes(sequences, groups, "cpu")
    prefixes = {(group, *ids[: end + 1]) for ids, group in zip(sequences, groups) for end in range(len(ids))}
    assert len(batch.input_ids) == len(prefixes)
    for sequence, group, padded_indices in zip(sequences, groups, batch.token_indices):
        indices = padded_indices[: len(sequence)]
        assert batch.input_ids[indices].tolist() == sequence
        assert batch.positions[indices].tolist() == list(range(len(sequence)))
        assert {groups[index] for index in batch.sequence_indices[indices]} == {group}
