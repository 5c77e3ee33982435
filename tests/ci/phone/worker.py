"""Run LiteRT files for a test, in a process that may be on a GPU or emulated. It does not import renn_tf.

A call is a pickled (path, tensors) on stdin. Its reply is the output tensors, on stdout.
"""

import functools
import os
import pickle
import sys

import numpy as np


def load_interpreter(path, runtime):
    interpreter = __import__(f"{runtime}.interpreter").interpreter.Interpreter(path)
    return interpreter.get_signature_runner()


def load_compiled_model(path, mode):
    from ai_edge_litert.compiled_model import CompiledModel
    from ai_edge_litert.hardware_accelerator import HardwareAccelerator
    from ai_edge_litert.options import CpuOptions, GpuOptions, Options

    if mode == "gpu":  # with no CPU to fall back on, one unsupported op fails the file
        options = Options(HardwareAccelerator.GPU, gpu_options=GpuOptions(enforce_f32=True))
    else:
        options = Options(cpu_options=CpuOptions(xnnpack_flags=7))
    model = CompiledModel.from_file(path, options=options)
    (signature,) = model.get_signature_list()
    shapes = {name: tensor["shape"] for name, tensor in model.get_output_tensor_details(signature).items()}

    def run(**tensors):
        inputs = {name: model.create_input_buffer_by_name(signature, name) for name in tensors}
        outputs = {name: model.create_output_buffer_by_name(signature, name) for name in shapes}
        for name, tensor in tensors.items():
            inputs[name].write(np.ascontiguousarray(tensor))
        model.run_by_name(signature, inputs, outputs)
        return {
            name: np.reshape(outputs[name].read(int(np.prod(shape)), np.float32), shape)
            for name, shape in shapes.items()
        }

    return run


def dump(value, tensors, stream):
    """Pickle the arrays as bytes, because NumPy 1 cannot unpickle NumPy 2's arrays."""
    serialized = {name: (array.shape, array.astype("<f4").tobytes()) for name, array in tensors.items()}
    pickle.dump((value, serialized), stream)
    stream.flush()


def load(stream):
    value, serialized = pickle.load(stream)
    return value, {
        name: np.frombuffer(data, "<f4").reshape(shape) for name, (shape, data) in serialized.items()
    }


def main(mode):
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # native code prints
    load_model = functools.cache(load_compiled_model if mode in ("gpu", "float16") else load_interpreter)
    while sys.stdin.buffer.peek(1):
        path, tensors = load(sys.stdin.buffer)
        dump(None, load_model(path, mode)(**tensors), replies)


if __name__ == "__main__":
    main(sys.argv[1])
