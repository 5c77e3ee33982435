"""Resume a run that a previous release started, with the data splits and defaults of that release."""

import logging
import math

from renn_tf import scoring
from renn_tf.data import Data, Split
from renn_tf.data.split_restoration import restore_training_splits
from renn_tf.errors import RennError
from renn_tf.facts import STRETCH
from renn_tf.migrations import runs
from renn_tf.models import SplitModel
from renn_tf.training.checkpoint import Checkpoint
from renn_tf.training.settings import Settings

_ACCURACY_SAMPLE_SIZE = 256
_MAX_STANDARD_ERRORS = 4

log = logging.getLogger(__name__)


def uses_data(settings: Settings, data: Data) -> bool:
    """Return True if the run has the name and the split seed of `data`."""
    return settings.data.get("name") == data.name and settings.data.get("split_seed") == data.split_seed


def restore_legacy_data(resumed: Settings | None, data: Data) -> Data:
    """Return `data` with its backup files and duplicates, if the resumed run predates split hashes."""
    if resumed is None or "omits_split_hashes" in resumed.origin:
        return data
    if data.load_with_backups is not None:
        log.info("The resumed run started with the backup images, and therefore keeps them.")
        data = data.load_with_backups()
    return data.without_hashes()


def restore_legacy_splits(settings: Settings, data: Data) -> Data:
    """Return `data` with the splits and the image fit of the run that `settings` describes."""
    return restore_training_splits(data, settings.origin).with_fit(STRETCH)


def restore_defaults(settings: Settings, model: SplitModel) -> None:
    """Set each default that has changed since the run started to the run's value."""
    model.image_fit = STRETCH
    options = model.provenance.options or {}
    for name, value in runs.get_legacy_defaults(settings.options, options).items():
        options = {**options, name: value}
        model.update_provenance(options=options)
        setattr(model, name, value)


def check_accuracy(model: SplitModel, resumed: Checkpoint, validation: Split) -> None:
    """Raise if a restored model is far less accurate than the run's history records.

    This replaces the config checksum, which is not comparable between formats. It detects a changed layer
    that has no weights, as with another pixel range. Format 1 has no checksum of the training files, so there
    it replaces that checksum too.
    """
    recorded_accuracy = resumed.history[-1].get("val_accuracy")
    if recorded_accuracy is None or not len(validation):
        return
    sample = validation.sample(_ACCURACY_SAMPLE_SIZE)
    accuracy = scoring.evaluate(model, sample, model.d, model.output_kind)["accuracy"]
    max_standard_error = 0.5 / math.sqrt(len(sample))
    if accuracy < recorded_accuracy - _MAX_STANDARD_ERRORS * max_standard_error:
        raise RennError(
            f"The run's checkpoint scored {recorded_accuracy:.1%} on the validation images, and scores "
            f"{accuracy:.1%} in this model. Repeat the run's original options, or choose another `out`."
        )
