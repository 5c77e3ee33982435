"""TFDS mock data for a real builder, with the metadata of a prepared dataset."""

from contextlib import contextmanager

import tensorflow_datasets as tfds


@contextmanager
def mock_dataset(name, directory, count, splits=("train", "test"), **options):
    """Make `data.load(name, data_dir=directory)` yield `count` random examples for each split."""
    builder = tfds.builder(name, data_dir=directory)
    template = tfds.core.ShardedFileTemplate(builder.data_dir, dataset_name=name, filetype_suffix="tfrecord")
    infos = [tfds.core.SplitInfo(split, [count], 0, template.replace(split=split)) for split in splits]
    builder.info.set_splits(tfds.core.SplitDict(infos))
    builder.data_path.mkdir(parents=True, exist_ok=True)
    builder.info.write_to_directory(builder.data_dir)
    policy = tfds.testing.MockPolicy.USE_FILES
    with tfds.testing.mock_data(num_examples=count, data_dir=str(directory), policy=policy, **options):
        yield
