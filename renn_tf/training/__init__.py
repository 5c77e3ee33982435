"""Train a split model from a recipe, in a run directory that allows resuming."""

from renn_tf.training.distributed import strategy_from_environment
from renn_tf.training.losses import Distillation
from renn_tf.training.recipe import Recipe
from renn_tf.training.run import train

__all__ = ["Distillation", "Recipe", "strategy_from_environment", "train"]
