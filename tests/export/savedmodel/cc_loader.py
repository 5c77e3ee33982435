"""Run SavedModels through TensorFlow's C++ loader, as TF Serving does, with only the standard library.

A script, so that another environment's Python can run it. It reads a JSON list of calls on standard
input, and prints the results with the library's version and the modules that it imported.
"""

import base64
import ctypes
import importlib.util
import json
import sys
from ctypes import POINTER, byref, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

FLOAT, STRING = 1, 7
STRING_SIZE = 24  # of a TF_TString

package = Path(importlib.util.find_spec("tensorflow").origin).parent
ctypes.CDLL(str(package / "libtensorflow_framework.so.2"), ctypes.RTLD_GLOBAL)
library = ctypes.CDLL(str(package / "libtensorflow_cc.so.2"))


class Output(ctypes.Structure):
    _fields_ = (("operation", c_void_p), ("index", c_int))


class Pointer(c_void_p):
    """ctypes turns a plain `c_void_p` result into an int, which it would pass back as 32 bits."""


def call(name, *arguments, returns=Pointer):
    function = getattr(library, f"TF_{name}")
    function.restype = returns
    return function(*arguments)


def call_checked(name, *arguments):
    status = call("NewStatus")
    result = call(name, *arguments, status)
    if call("GetCode", status, returns=c_int):
        raise RuntimeError(call("Message", status, returns=c_char_p).decode())
    return result


def load(directory):
    graph, tags = call("NewGraph"), (c_char_p * 1)(b"serve")
    options = call("NewSessionOptions")
    return graph, call_checked(
        "LoadSessionFromSavedModel", options, None, directory.encode(), tags, 1, graph, None
    )


def get_output(graph, tensor_name):
    operation, index = tensor_name.split(":")
    return Output(call("GraphOperationByName", graph, operation.encode()), int(index))


def to_tensor(shape, strings, pieces):
    size = STRING_SIZE * len(pieces) if strings else len(pieces[0])
    dims = (c_int64 * len(shape))(*shape)
    tensor = call("AllocateTensor", STRING if strings else FLOAT, dims, len(shape), c_size_t(size))
    data = call("TensorData", tensor).value
    if not strings:
        ctypes.memmove(data, pieces[0], size)
        return tensor
    for index, piece in enumerate(pieces):
        slot = c_void_p(data + STRING_SIZE * index)
        call("StringInit", slot)
        call("StringCopy", slot, piece, c_size_t(len(piece)))
    return tensor


def from_tensor(tensor, strings):
    data = call("TensorData", tensor).value
    if not strings:
        return [ctypes.string_at(data, call("TensorByteSize", tensor, returns=c_size_t))]
    count = call("TensorElementCount", tensor, returns=c_int64)
    slots = [c_void_p(data + STRING_SIZE * index) for index in range(count)]
    return [
        ctypes.string_at(call("StringGetDataPointer", slot), call("StringGetSize", slot, returns=c_size_t))
        for slot in slots
    ]


def run(graph, session, job):
    input_tensor = to_tensor(
        job["shape"], job["strings"], [base64.b64decode(piece) for piece in job["pieces"]]
    )
    output_tensor = Pointer()
    feed = (byref(get_output(graph, job["input"])), POINTER(Pointer)(input_tensor), 1)
    fetch = (byref(get_output(graph, job["output"])), byref(output_tensor), 1)
    try:
        call_checked("SessionRun", session, None, *feed, *fetch, None, 0, None)
    except RuntimeError as error:
        return {"error": str(error)}
    return {
        "pieces": [base64.b64encode(piece).decode() for piece in from_tensor(output_tensor, job["strings"])]
    }


if __name__ == "__main__":
    jobs = json.load(sys.stdin)
    sessions = {directory: load(directory) for directory in {job["directory"] for job in jobs}}
    results = [run(*sessions[job["directory"]], job) for job in jobs]
    version = call("Version", returns=c_char_p).decode()
    json.dump({"version": version, "modules": sorted(sys.modules), "results": results}, sys.stdout)
