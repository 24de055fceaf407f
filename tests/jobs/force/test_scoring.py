from collections import Counter

import numpy as np

from voxmill.jobs.force.scoring import shuffle_labels


def test_shuffling_keeps_what_groups_say_about_labels():
    rng, groups = np.random.default_rng(0), np.arange(60) // 5
    by_group = shuffle_labels(groups % 3, groups, rng)
    assert (by_group != groups % 3).any()
    assert not np.ptp(by_group.reshape(12, 5), axis=1).any()
    mixed = rng.permutation(60) % 7
    within = shuffle_labels(mixed, groups, rng)
    assert (within != mixed).any()
    assert Counter(zip(groups, within, strict=True)) == Counter(zip(groups, mixed, strict=True))
