import numpy as np

from renn_tf import data


def make_split(labels, **options):
    images = np.random.default_rng(0).integers(0, 256, (len(labels), 4, 4), np.uint8)
    private = options.get("private_train")
    return data.from_arrays(images, labels, images[::-1] // 2, labels, private_test=private, **options).test


LONG_TAIL_LABELS = np.concatenate([np.zeros(900, int), np.arange(1, 101)])


def test_sample_covers_every_class_within_limit():
    split = make_split(LONG_TAIL_LABELS)
    for seed in range(5):
        sample = split.sample(120, seed)
        assert len(sample) == 120 and len(set(sample.labels)) == 101
    assert len(set(split.sample(30).labels)) == 30


def test_sample_equals_uniform_sample_that_covers_classes():
    split = make_split(np.arange(300) % 3)
    indices = np.sort(np.random.default_rng(4).permutation(300)[:50])
    np.testing.assert_array_equal(split.arrays(50, seed=4)[0], split.images(indices))


def test_sample_per_class_can_exceed_limit():
    sample = make_split(np.arange(500) % 100).sample(20, per_class=3)
    assert np.bincount(sample.labels).tolist() == [3] * 100


def test_sample_covers_private_classes():
    sample = make_split(np.arange(1000) % 2, private_train=LONG_TAIL_LABELS).sample(110)
    assert len(set(sample.private_labels)) == 101 and len(set(sample.labels)) == 2


def test_sample_covers_rare_labels():
    rows = np.zeros((1000, 3))
    rows[:, 0] = rows[7, 1] = rows[::2, 2] = 1
    rows[9, 0] = 0
    labels = make_split(rows).sample(6).labels
    assert labels.max(axis=0).all() and not labels.min(axis=0).any()
