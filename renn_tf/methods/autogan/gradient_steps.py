"""Gradient steps on a subset of a model's weights inside one `train_step`, on TensorFlow and on JAX.

`keras.ops` has no gradients, so this module has the backend-specific code. Both classes let the algorithm be
written once, as code that reads and assigns variables.

All subnetworks use the compiled optimizer. Its slots are per weight, so they share only its iteration count,
which is held constant during a batch. Schedules, callbacks, loss scaling and checkpoints therefore see one
optimizer that takes one step per batch, as in any other model.
"""

import warnings
from collections.abc import Callable, Sequence

import keras
from keras import ops

from renn_tf._utils.internals import enable_onednn_kernels
from renn_tf._utils.types import Tensor

type LossFn = Callable[[], Tensor]
# The state that Keras passes to `train_step` on JAX: trainable, non-trainable, optimizer and metric values.
type State = tuple[list[Tensor], ...]


class TensorFlowUpdater:
    """Updates the variables in place, on one device or as a replica of a `tf.distribute` strategy."""

    def __init__(self, model: keras.Model) -> None:
        import tensorflow as tf

        self._model = model
        self._optimizer = model.optimizer
        if not self._optimizer.built:
            self._optimizer.build(model.trainable_variables)
        self.replica_count: int = tf.distribute.get_strategy().num_replicas_in_sync

    def minimize(self, loss_fn: LossFn, weights: Sequence[keras.Variable], step_count: int) -> None:
        """Take `step_count` optimizer steps on `loss_fn()`, updating only `weights`."""
        import tensorflow as tf

        @enable_onednn_kernels(self._model)  # a loop body is a separate graph
        def run_step(_: int, carry: Tensor) -> Tensor:
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch([weight.value for weight in weights])
                scaled_loss = self._optimizer.scale_loss(loss_fn())
            iterations = ops.convert_to_tensor(self._optimizer.iterations) + 0  # a copy
            self._optimizer.apply(tape.gradient(scaled_loss, weights), weights)
            self._optimizer.iterations.assign(iterations)
            return carry

        if tf.distribute.has_strategy():
            # Replicas cannot all-reduce gradients inside a graph loop.
            for index in range(step_count):
                run_step(index, 0)
        else:
            ops.fori_loop(0, step_count, run_step, 0)


class JaxUpdater:
    """Keeps the variables' values in the stateless `scope`, which must be active during each method call."""

    replica_count = 1

    def __init__(self, model: keras.Model, state: State) -> None:
        self._optimizer = model.optimizer
        self._trainable = model.trainable_variables
        self._variables = (
            model.trainable_variables,
            model.non_trainable_variables,
            model.optimizer.variables,
            model.metrics_variables,
        )
        self.scope = self._create_scope(state)

    def get_state(self) -> State:
        """Return the values in the innermost active scope."""
        return tuple([variable.value for variable in group] for group in self._variables)

    def minimize(self, loss_fn: LossFn, weights: Sequence[keras.Variable], step_count: int) -> None:
        """Take `step_count` optimizer steps on `loss_fn()`, updating only `weights`."""
        import jax

        def compute_scaled_loss(values: list[Tensor], state: State) -> tuple[Tensor, State]:
            with self._create_scope(state):
                _assign_variables(weights, values)
                return self._optimizer.scale_loss(loss_fn()), self.get_state()

        def run_step(_: int, state: State) -> State:
            with self._create_scope(state):
                values = [weight.value for weight in weights]
                gradients, state = jax.grad(compute_scaled_loss, has_aux=True)(values, state)
                iterations = self._optimizer.iterations.value
            trainable, non_trainable, slots, metrics = state
            gradients_by_id = {
                id(weight): gradient for weight, gradient in zip(weights, gradients, strict=True)
            }
            all_gradients = [gradients_by_id.get(id(weight)) for weight in self._trainable]
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Gradients do not exist")  # for the other subnetworks
                trainable, slots = self._optimizer.stateless_apply(slots, all_gradients, trainable)
            with self._create_scope((trainable, non_trainable, slots, metrics)):
                self._optimizer.iterations.assign(iterations)
                return self.get_state()

        final_state = jax.lax.fori_loop(0, step_count, run_step, self.get_state())
        for group, values in zip(self._variables, final_state, strict=True):
            _assign_variables(group, values)

    def _create_scope(self, state: State) -> keras.StatelessScope:
        state_mapping: list[tuple[keras.Variable, Tensor]] = []
        for group, values in zip(self._variables, state, strict=True):
            state_mapping += zip(group, values, strict=True)
        return keras.StatelessScope(state_mapping)


def _assign_variables(variables: Sequence[keras.Variable], values: Sequence[Tensor]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
