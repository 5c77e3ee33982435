"""Infer a split from the name of a directory, a table or an array."""

import re

from renn_tf.data.examples import TEST, TRAIN, VALIDATION

SPLIT_KEYWORDS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validate", "validation", "dev", "eval", "evaluation"), VALIDATION),
    **dict.fromkeys(("test", "testing", "holdout"), TEST),
}

_AFFIXES = "(?:data|set|split|images?|imgs?|pictures|photos|files|folder|dir)*"
_SPLIT_NAME = re.compile(f"{_AFFIXES}({'|'.join(SPLIT_KEYWORDS)}){_AFFIXES}")


def split_words(name: str) -> list[str]:
    """Return the lowercase words of `name`: `TrainSet_2` gives "train" and "set"."""
    return re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())


def parse_split_name(name: str) -> int | None:
    """Return the ID of the only split that `name` mentions, as in `seg_train`, or else None."""
    matches = [_SPLIT_NAME.fullmatch(word) for word in split_words(name)]
    split_ids = {SPLIT_KEYWORDS[match[1]] for match in matches if match}
    return split_ids.pop() if len(split_ids) == 1 else None


def is_unambiguous_split_name(name: str) -> bool:
    """Return True if `name` can only denote a split, as `training_set` does and `train_station` does not."""
    return bool(_SPLIT_NAME.fullmatch("".join(split_words(name))))
