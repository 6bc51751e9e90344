"""Typed, checksummed JSON, in which checkpoints and bundles store their metadata."""

import hashlib
import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from mmedge.runtime.errors import MmedgeError


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


_CHECKSUM_FIELD = "sha256"  # Of all the other fields.


def add_checksum(fields: dict[str, Any]) -> dict[str, Any]:
    """The checksum covers the values, so line endings and indentation do not affect it."""
    fields = {name: value for name, value in fields.items() if name != _CHECKSUM_FIELD}
    return fields | {_CHECKSUM_FIELD: hashlib.sha256(json.dumps(fields).encode()).hexdigest()}


def compute_record_checksum(record: Record) -> str:
    """A model's record lists the checksums of its files, so this identifies the whole model."""
    return hashlib.sha256(record.model_dump_json().encode()).hexdigest()


def write_record(record: Record, path: Path) -> None:
    fields = add_checksum(json.loads(record.model_dump_json()))
    path.write_text(json.dumps(fields, indent=1, ensure_ascii=False), encoding="utf-8")


def read_record[R: Record](record_type: type[R], path: Path) -> R:
    """Read a file whose record has a `format_version`."""
    latest_version = record_type.model_fields["format_version"].default
    try:
        fields = json.loads(path.read_bytes())
        if fields["format_version"] > latest_version:
            raise MmedgeError(
                f"{path} has format version {fields['format_version']}, and this mmedge reads "
                f"versions up to {latest_version}. Upgrade mmedge."
            )
        if fields.pop(_CHECKSUM_FIELD) != add_checksum(fields)[_CHECKSUM_FIELD]:
            raise create_corruption_error(path, "it has been modified")
        return record_type.model_validate(fields)
    except ValidationError as error:
        first_error = error.errors()[0]
        location = ".".join(map(str, first_error["loc"]))
        raise create_corruption_error(path, f"{location}: {first_error['msg']}") from error
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise create_corruption_error(
            path, "it is truncated, or is not the JSON that mmedge wrote"
        ) from error


def create_corruption_error(path: Path, reason: str) -> MmedgeError:
    return MmedgeError(
        f"{path} is damaged: {reason}. Copy the whole directory again, or recreate it."
    )
