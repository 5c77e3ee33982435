"""Simulate the rounding of other correct runtimes, to measure how far their outputs may be from ours.

A tolerance that is too tight would stop an app on a correct phone, and a network can amplify rounding errors
without bound: one int8 step can be a quarter of a short code. So no fixed tolerance fits every model.
"""

from collections.abc import Callable, Sequence

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from renn_tf.client.encodings import Tensors
from renn_tf.client.known_answer import RunFileFn
from renn_tf.client.manifest import Manifest
from renn_tf.export.litert import flatbuffer

TOLERANCE_FACTOR = 3  # times the maximum error of the perturbed runtimes

_INT8_SEED_COUNT = 4
# The perturbation of an input, relative to its value.
_INT8_NOISE = 0.01
_FLOAT_NOISE = 1e-5

type NoiseSampler = Callable[[Sequence[int]], np.ndarray]


def make_perturbed_runners(manifest: Manifest, *, exact_shares: bool = False) -> list[RunFileFn]:
    """Return perturbed runtimes for a bundle's files: other kernels, and noise that simulates rounding.

    Args:
        exact_shares: The inputs will be real server replies. Their shares are exact on every runtime, and the
            device verifies them, so they get no noise.
    """
    runners = [make_runner(manifest.read, OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES)]
    seed_count = _INT8_SEED_COUNT if manifest.quantize == "int8" else 1
    for seed in range(seed_count):
        for sign in (1, -1):
            runners.append(_make_perturbed_runner(manifest, _make_noise_sampler(seed, sign), exact_shares))
    return runners


def make_runner(read: Callable[[str], bytes], kernels: OpResolverType = OpResolverType.AUTO) -> RunFileFn:
    """Return a function that loads the file at a path with `read`, and runs it once."""

    def run(path: str, inputs: Tensors) -> Tensors:
        interpreter = Interpreter(model_content=read(path), experimental_op_resolver_type=kernels)
        return interpreter.get_signature_runner()(**inputs)

    return run


def _make_noise_sampler(seed: int, sign: int) -> NoiseSampler:
    """Return a sampler of standard normal arrays. The opposite `sign` gives the antithetic samples."""
    generator = np.random.default_rng(seed)
    return lambda shape: sign * generator.standard_normal(shape, np.float32)


def _make_perturbed_runner(manifest: Manifest, sample_noise: NoiseSampler, exact_shares: bool) -> RunFileFn:
    """Return a runtime that adds noise of the magnitude of the files' rounding error."""
    is_int8 = manifest.quantize == "int8"
    noise_scale = _INT8_NOISE if is_int8 else _FLOAT_NOISE

    def read(path: str) -> bytes:
        model_bytes = manifest.read(path)
        return _add_dequantization_noise(model_bytes, sample_noise) if is_int8 else model_bytes

    def perturb(values: np.ndarray) -> np.ndarray:
        # One noise term is shared by all values: integer pixels can fall on ties, which round one way.
        return values * (1 + noise_scale * (sample_noise(values.shape) + sample_noise([1])))

    def run(path: str, inputs: Tensors) -> Tensors:
        inputs = dict(inputs)
        if "image" in inputs:
            inputs["image"] = perturb(inputs["image"])
        elif not manifest.feature_encoding.is_integer:
            inputs["features"] = perturb(inputs["features"])
        elif not exact_shares:
            inputs["features"] = np.rint(perturb(inputs["features"]))
        return make_runner(read)(path, inputs)

    return run


def _add_dequantization_noise(model_bytes: bytes, sample_noise: NoiseSampler) -> bytes:
    """Add one quantization step of noise after each DEQUANTIZE of an activation, as runtimes differ by it."""
    model = flatbuffer.unpack(model_bytes)
    graph = model.subgraphs[0]
    operators = []
    for op in graph.operators:
        operators.append(op)
        if flatbuffer.get_op_name(model, op) != "DEQUANTIZE":
            continue
        source = graph.tensors[op.inputs[0]]
        if flatbuffer.is_constant(model, source):
            continue
        scale = np.float32(source.quantization.scale[0])
        exact = flatbuffer.add_tensor(graph, "exact", source.shape)
        error = flatbuffer.add_constant(model, graph, "error", scale * sample_noise(source.shape))
        add = flatbuffer.make_operator(model, schema.BuiltinOperator.ADD, [exact, error], op.outputs[0])
        add.builtinOptionsType = schema.BuiltinOptions.AddOptions
        add.builtinOptions = schema.AddOptionsT()
        op.outputs = [exact]
        operators.append(add)
    if len(operators) == len(graph.operators):
        return model_bytes
    graph.operators = operators
    return flatbuffer.pack(model)
