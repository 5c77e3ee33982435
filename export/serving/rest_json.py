"""The bodies of TF Serving's REST predict, status and metadata calls."""

import json
import re
from typing import NamedTuple

import numpy as np
import pybase64
from google.protobuf import json_format

from renn_tf.client import wire
from renn_tf.export.serving.model_repository import RequestError, SignatureRunner, Version
from renn_tf.export.serving.parse_limits import check_json_elements

# The three constant segments of a body, as this package's clients write it.
_PREFIX = re.compile(rb'\{"signature_name":"(?P<signature>\w{1,32})","instances":\[\{"b64":"')
_ROW_SEPARATOR = b'"},{"b64":"'
_SUFFIX = b'"}]}'


class FlatRequest(NamedTuple):
    """Rows of bytes, and the signature to run on them."""

    runner: SignatureRunner
    rows: list[bytes]


def parse_flat_request(version: Version, body: bytes) -> FlatRequest | None:
    """Parse a body in our clients' exact layout, without a JSON parser. Return None for any other body."""
    prefix = _PREFIX.match(body)
    if prefix is None or not body.endswith(_SUFFIX, prefix.end()):
        return None
    encoded_rows = body[prefix.end() : -len(_SUFFIX)].split(_ROW_SEPARATOR, maxsplit=wire.MAX_ROWS - 1)
    try:
        rows = [pybase64.b64decode(text, validate=True) for text in encoded_rows]
    except ValueError:
        return None
    runner = version.get_signature(prefix["signature"].decode())
    return FlatRequest(runner, rows) if runner.takes_bytes else None


def predict_rows(runner: SignatureRunner, rows: list[bytes], key: bytes = b"predictions") -> bytes:
    """Run a bytes signature on `rows`, and return the response body."""
    runner.check_shape((len(rows),))
    replies = [pybase64.b64encode(reply) for reply in runner.run(rows)]
    return b'{"%s":[{"b64":"%s"}]}' % (key, _ROW_SEPARATOR.join(replies))


def predict(version: Version, body: bytes) -> bytes:
    """Return the response to a request in the row format (`instances`) or the columnar one (`inputs`)."""
    flat_request = parse_flat_request(version, body)
    if flat_request is not None:
        return predict_rows(flat_request.runner, flat_request.rows)
    check_json_elements(body, version.row_shapes, version.max_rows)
    try:
        request = json.loads(body)  # unlike msgspec, it reads a bare NaN, as TF Serving does
    except (ValueError, RecursionError) as error:
        raise RequestError(f"JSON Parse error: {error}") from error
    if not isinstance(request, dict) or len(request.keys() & {"instances", "inputs"}) != 1:
        raise RequestError(
            "The body must be a JSON object with exactly one of the keys 'instances' and 'inputs'."
        )
    signature = request.get("signature_name", "")
    if not isinstance(signature, str):
        raise RequestError("'signature_name' must be a string.")
    runner = version.get_signature(signature)

    if "inputs" in request:
        key = b"outputs"
        rows = _check_row_list(_unwrap_tensor(request["inputs"], runner.input, allows_other_keys=True))
    else:
        key = b"predictions"
        rows = [
            _unwrap_tensor(row, runner.input, allows_other_keys=False)
            for row in _check_row_list(request["instances"])
        ]
    if runner.takes_bytes:
        runner.check_shape((len(rows),))
        return predict_rows(runner, [_decode_string(row) for row in rows], key)
    result = runner.run(_to_float_array(rows, runner))
    return b'{"%s":%s}' % (key, json.dumps(result.tolist()).encode())


def format_status(availability: dict[int, bool], name: str, version: int | None) -> bytes:
    """Return the status response for `version`, or for all versions if it is None."""
    states = [
        _format_version_state(number, has_loaded)
        for number, has_loaded in availability.items()
        if version in (None, number)
    ]
    if not states:
        description = "any versions" if version is None else f"version {version}"
        raise RequestError(f"Could not find {description} of model {name}", "NOT_FOUND")
    return json.dumps({"model_version_status": states}).encode()


def format_metadata(version: Version, name: str) -> bytes:
    """Return the metadata response, which describes the signatures."""
    signatures = {
        signature: json_format.MessageToDict(
            definition, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
        )
        for signature, definition in version.servable.signatures.items()
    }
    spec = {"name": name, "signature_name": "", "version": str(version.number)}
    return json.dumps(
        {"model_spec": spec, "metadata": {"signature_def": {"signature_def": signatures}}}
    ).encode()


def _format_version_state(number: int, has_loaded: bool) -> dict[str, object]:
    if has_loaded:
        return {
            "version": str(number),
            "state": "AVAILABLE",
            "status": {"error_code": "OK", "error_message": ""},
        }
    failure = {
        "error_code": "UNKNOWN",
        "error_message": "The version failed to load. The server's log says why.",
    }
    return {"version": str(number), "state": "END", "status": failure}


def _check_row_list(value: object) -> list[object]:
    if not isinstance(value, list) or not value:
        raise RequestError("'instances' or 'inputs' must hold a nonempty list of rows.")
    return value


def _unwrap_tensor(value: object, name: str, allows_other_keys: bool) -> object:
    """Return the tensor in `{name: tensor}`, or `value` itself if it is an unnamed tensor."""
    if not isinstance(value, dict) or value.keys() == {"b64"}:
        return value
    if name not in value or (len(value) > 1 and not allows_other_keys):
        raise RequestError(f"The signature's only input is {name!r}. Received: keys={list(value)[:8]}")
    return value[name]


def _decode_string(value: object) -> bytes:
    try:
        if isinstance(value, str):
            return value.encode()
        if isinstance(value, dict) and value.keys() == {"b64"}:
            return pybase64.b64decode(value["b64"], validate=True)
    except (ValueError, TypeError) as error:
        raise RequestError(f"Unable to decode a string: {error}") from error
    raise RequestError('Each row of this signature is a string, or {"b64": "..."}.')


def _to_float_array(rows: list[object], runner: SignatureRunner) -> np.ndarray:
    # Check the types first: NumPy would convert "1" and true to numbers, and null to NaN.
    try:
        values = np.array(rows, dtype=object)
        runner.check_shape(values.shape)
        if not set(map(type, values.flat)) <= {float, int}:
            raise RequestError(f"Input {runner.input!r} must hold only numbers.")
        with np.errstate(over="ignore"):
            return values.astype(np.float32)
    except (ValueError, OverflowError) as error:
        raise RequestError(f"Input {runner.input!r} is not a tensor of float32: {error}") from error
