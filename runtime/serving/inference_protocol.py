"""The Open Inference Protocol's messages, with its extension for binary tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, Literal

import pyarrow as pa
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import to_json

from mmedge.runtime.errors import MmedgeError, format_value
from mmedge.runtime.outputs import ERROR_FIELD, WARNING_FIELD, Output, get_embedding_column_name
from mmedge.runtime.serving.batching import OutputColumns
from mmedge.runtime.serving.json_parsing import parse_json
from mmedge.runtime.serving.limits import check_table_size
from mmedge.runtime.serving.served_model import RequestRows, ServedModel
from mmedge.runtime.serving.tensor_data import decode_cells, encode_binary, iter_values
from mmedge.runtime.tables.list_cells import get_list_separator, join_list_cells
from mmedge.runtime.tables.value_parsing import normalize_column_name

JSON_LENGTH_HEADER = "Inference-Header-Content-Length"
MODEL_VERSION = "1"

_DATATYPE_BY_ARROW_TYPE = {
    pa.string(): "BYTES",
    pa.int64(): "INT64",
    pa.float64(): "FP64",
    pa.bool_(): "BOOL",
}


class _Message(BaseModel):
    model_config = ConfigDict(strict=True)


class _Parameters(_Message):
    binary_data_size: Annotated[int, Field(ge=0)] | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False
    # Unsupported extensions. Ignoring them would return other outputs than were requested.
    classification: Literal[0] = 0
    shared_memory_region: None = None


_DEFAULT_PARAMETERS = _Parameters()


class _InputTensor(_Message):
    name: str
    datatype: str
    shape: Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1, max_length=8)]
    parameters: _Parameters | None = None
    data: list[Any] | None = None


class _RequestedOutput(_Message):
    name: str
    parameters: _Parameters | None = None


class _RequestMessage(_Message):
    id: str | None = None
    parameters: _Parameters | None = None
    inputs: Annotated[list[_InputTensor], Field(min_length=1, fail_fast=True)]
    outputs: Annotated[list[_RequestedOutput], Field(fail_fast=True)] | None = None


@dataclass(frozen=True)
class InferenceRequest:
    id: str | None
    rows: RequestRows
    output: Output
    is_binary_by_name: dict[str, bool]  # Of each requested output tensor.
    has_error_output: bool  # It requested `error`, so the client finds the failed rows there.


def build_model_metadata(served: ServedModel) -> dict[str, Any]:
    def describe_input(name: str, kind: str) -> dict[str, Any]:
        datatype = "FP64" if kind == "number" else "BYTES"
        return {"name": name, "datatype": datatype, "shape": [-1], "parameters": {"kind": kind}}

    return {
        "name": served.name,
        "versions": [MODEL_VERSION],
        "platform": f"mmedge_{served.model.backend}",
        "inputs": [
            describe_input(column.name, column.kind) for column in served.default_output.columns
        ],
        "outputs": [
            {"name": name, "datatype": datatype, "shape": [-1, *row_shape]}
            for name, (_, datatype, row_shape) in _describe_outputs(served.default_output).items()
        ],
    }


@cache
def _describe_outputs(output: Output) -> dict[str, tuple[int, str, list[int]]]:
    """By name: each output's column index, its datatype, and the shape of one row."""
    widths = {
        get_embedding_column_name(embedding): [embedding.width]
        for embedding in output.request.embeddings
    }
    return {
        field.name: (i, _get_datatype(field), widths.get(field.name, []))
        for i, field in enumerate(output.schema)
    }


def _get_datatype(field: pa.Field) -> str:
    """A list of labels is sent as joined text, since a tensor's rows have one length."""
    is_joined = get_list_separator(field) is not None
    return "BYTES" if is_joined else _DATATYPE_BY_ARROW_TYPE.get(field.type, "FP32")


def decode_request(
    served: ServedModel, body: bytes, json_length_header: str | None
) -> InferenceRequest:
    json_length = len(body)
    if json_length_header is not None:
        if not (json_length_header.isdecimal() and len(json_length_header) < 20):
            raise MmedgeError(
                f"{JSON_LENGTH_HEADER} is {format_value(json_length_header)}. Expected a number."
            )
        if (json_length := int(json_length_header)) > len(body):
            raise MmedgeError(
                f"{JSON_LENGTH_HEADER} is {json_length}, and the body has {len(body)} bytes."
            )
    try:
        request = _RequestMessage.model_validate(parse_json(body[:json_length]))
    except ValidationError as error:
        first_error = error.errors()[0]
        location = ".".join(map(str, first_error["loc"])) or "its body"
        raise MmedgeError(f"Invalid inference request. {location}: {first_error['msg']}.") from None
    rows = _decode_rows(served, request.inputs, memoryview(body)[json_length:])
    is_binary_default = (request.parameters or _DEFAULT_PARAMETERS).binary_data_output
    binary_flags = {
        tensor.name: (tensor.parameters or _DEFAULT_PARAMETERS).binary_data
        for tensor in request.outputs or ()
    }
    message_names = WARNING_FIELD.name, ERROR_FIELD.name
    output = _select_output(served, [name for name in binary_flags if name not in message_names])
    is_binary_by_name = {
        name: is_binary_default if binary_flags.get(name) is None else bool(binary_flags[name])
        for name in binary_flags or _describe_outputs(output)
    }
    return InferenceRequest(
        request.id, rows, output, is_binary_by_name, ERROR_FIELD.name in binary_flags
    )


def _select_output(served: ServedModel, names: Sequence[str]) -> Output:
    if not names:
        return served.default_output
    default_names = served.default_output.schema.names
    embeddings = {
        get_embedding_column_name(embedding): embedding.name
        for embedding in served.model.spec.embeddings
    }
    if set(names) <= embeddings.keys():
        return served.get_embedding_output([embeddings[name] for name in names])
    if unknown := set(names) - set(default_names):
        choices = format_value(default_names, 300)
        if embeddings:
            choices += f", or some of {format_value(list(embeddings), 300)}"
        raise MmedgeError(
            f"Unknown outputs {format_value(sorted(unknown))}. Expected some of {choices}."
        )
    return served.default_output


def _decode_rows(
    served: ServedModel, inputs: Sequence[_InputTensor], binary: memoryview
) -> RequestRows:
    row_count, columns = inputs[0].shape[0], dict[str, Sequence[Any]]()
    check_table_size(row_count, len(inputs))
    for tensor in inputs:
        size = (tensor.parameters or _DEFAULT_PARAMETERS).binary_data_size
        try:
            if tensor.name in columns:
                raise ValueError("it is given twice")
            if tensor.shape[0] != row_count:
                raise ValueError(
                    f"it has {tensor.shape[0]} rows, and the first input has {row_count}"
                )
            if (size or 0) > len(binary):
                raise ValueError(f"binary_data_size is {size}, and {len(binary)} bytes are left")
            content, binary = None if size is None else binary[:size], binary[size or 0 :]
            kind = served.column_kinds.get(normalize_column_name(tensor.name))
            columns[tensor.name] = decode_cells(
                tensor.datatype, tensor.shape, tensor.data, content, kind
            )
        except (ValueError, TypeError, OverflowError) as error:
            raise MmedgeError(
                f"The input {format_value(tensor.name)} cannot be read: {error}."
            ) from None
    if binary:
        raise MmedgeError(f"The body has {len(binary)} bytes that no binary_data_size covers.")
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def encode_response(
    served: ServedModel, request: InferenceRequest, columns: OutputColumns
) -> tuple[bytes, bytes | None]:
    """The JSON, and the binary data if any was requested. A null float becomes NaN in both."""
    descriptions, outputs, chunks = _describe_outputs(request.output), [], []
    for name, is_binary in request.is_binary_by_name.items():
        column_index, datatype, row_shape = descriptions[name]
        cells = columns[column_index]
        if datatype == "BYTES":
            cells = join_list_cells(list(cells), request.output.schema.field(column_index))
        tensor: dict[str, Any] = {
            "name": name,
            "datatype": datatype,
            "shape": [len(cells), *row_shape],
        }
        values = iter_values(cells, datatype, row_shape)
        if is_binary:
            chunks.append(encode_binary(values, datatype))
            tensor["parameters"] = {"binary_data_size": len(chunks[-1])}
        else:
            tensor["data"] = values
        outputs.append(tensor)
    message = {"model_name": served.name, "model_version": MODEL_VERSION, "outputs": outputs}
    message |= {} if request.id is None else {"id": request.id}
    return to_json(message, inf_nan_mode="constants"), b"".join(chunks) if chunks else None
