"""The files of a pretrained model, on the Hugging Face Hub or in a directory."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch
from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache
from safetensors.torch import load

from mmedge.runtime.errors import MmedgeError
from mmedge.train.encoders.load_errors import describe_load_error, find_http_status

log = logging.getLogger(__name__)

CONFIG_FILE, MODULES_FILE = "config.json", "modules.json"
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class ModelRepository:
    source: str  # A hub id or a directory.
    revision: str | None
    subdirectory: str = ""  # Of the transformer. Early sentence-transformers models have one.
    _hub_files: dict[str, Path | None] = field(default_factory=dict, repr=False, compare=False)

    def resolve(self) -> Self:
        """Return it with an absolute directory, or with the hub's commit hash."""
        path = Path(self.source).expanduser()
        if path.is_dir():
            return replace(self, source=str(path.resolve()))
        if path.exists():
            raise self.create_error("It is a file. Pass the directory that contains config.json.")
        if not _HUB_ID.fullmatch(self.source):
            raise self.create_error(f"The directory {path.absolute()} does not exist.")
        if self.revision is not None:
            return self
        config_path = self.find_file(CONFIG_FILE, is_required=True) or self.find_file(MODULES_FILE)
        if config_path is None:
            raise self.create_error(f"It has no {CONFIG_FILE}, so it is not a transformers model.")
        return replace(self, revision=config_path.parent.name)

    def create_error(self, reason: str) -> MmedgeError:
        return MmedgeError(f"Cannot load the encoder {self.source!r}. {reason}")

    def find_file(self, name: str, is_required: bool = False) -> Path | None:
        """Download a file if necessary. Returns None if the repository has no such file.

        If the hub is unreachable, a file that is not cached counts as absent, as it does in
        `transformers` and `sentence-transformers`, unless `is_required`.
        """
        if Path(self.source).is_dir():
            return path if (path := Path(self.source, name)).is_file() else None
        if name not in self._hub_files:
            with self._report_errors():
                self._hub_files[name] = self._download_file(name, is_required)
        return self._hub_files[name]

    def read_json(self, name: str) -> Any:
        """Returns None if the repository has no such file."""
        if (path := self.find_file(name)) is None:
            return None
        try:
            return json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise self.create_error(f"{name} is not readable as JSON: {error}.") from error

    def load_tensors(self, subdirectory: str) -> dict[str, torch.Tensor]:
        with self._report_errors():
            if path := self.find_file(f"{subdirectory}/model.safetensors"):
                return load(path.read_bytes())
            if path := self.find_file(f"{subdirectory}/pytorch_model.bin"):
                return dict(torch.load(path, map_location="cpu", weights_only=True))
        raise self.create_error(f"{subdirectory} has no model.safetensors.")

    def load_config(self) -> Any:
        if self.find_file(Path(self.subdirectory, CONFIG_FILE).as_posix(), True) is None:
            raise self.create_error(f"It has no {CONFIG_FILE}, so it is not a transformers model.")
        with self._import_transformers() as transformers:
            return self._load(transformers.AutoConfig)

    def load_model(self, class_name: str) -> tuple[Any, list[str]]:
        """Return the model in FP32, and the names of the weights that the files lack."""
        with self._import_transformers() as transformers:
            model, report = self._load(
                getattr(transformers, class_name),
                dtype=torch.float32,
                disable_mmap=True,  # The files may be overwritten while the model is loaded.
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # Its own error would not name the weight.
            )
        for name, file_shape, config_shape in sorted(report["mismatched_keys"]):
            raise self.create_error(
                f"{name} has the shape {list(file_shape)}, and {CONFIG_FILE} implies "
                f"{list(config_shape)}."
            )
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.data = tensor.data.clone()  # A pytorch_model.bin is memory-mapped regardless.
        return model, list(report["missing_keys"])

    def load_tokenizer(self) -> Any:
        with self._import_transformers() as transformers:
            return self._load(transformers.AutoTokenizer)

    def load_image_processor_config(self) -> dict[str, Any]:
        with self._import_transformers():
            # In version 5.17, the top-level name requires torchvision, which this does not need.
            from transformers.models.auto.image_processing_auto import AutoImageProcessor

            return dict(self._load(AutoImageProcessor).to_dict())

    def _download_file(self, name: str, is_required: bool) -> Path | None:
        cached = try_to_load_from_cache(self.source, name, revision=self.revision)
        if self.revision is not None and cached is not None:  # The cache also records absences.
            return Path(cached) if isinstance(cached, str) else None
        try:
            return Path(hf_hub_download(self.source, name, revision=self.revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
            status_code = find_http_status(error)
            # A mirror's 404 may lack the header that identifies a missing file.
            if is_required or status_code not in (None, 404):
                raise
            if status_code is None and not constants.HF_HUB_OFFLINE:
                log.warning(f"The hub is unreachable, so {self.source} is used without {name}.")
            return None

    def _load(self, loader: Any, **options: object) -> Any:
        return loader.from_pretrained(
            self.source,
            revision=self.revision,
            subfolder=self.subdirectory,
            trust_remote_code=False,
            **options,
        )

    @contextmanager
    def _import_transformers(self) -> Iterator[Any]:
        """Yield `transformers` with its logging off, and raise its errors as `MmedgeError`."""
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        with self._report_errors():
            yield transformers

    @contextmanager
    def _report_errors(self) -> Iterator[None]:
        try:
            yield
        except (MmedgeError, MemoryError):
            raise
        except Exception as error:  # tokenizers and safetensors raise direct subclasses of it.
            raise self.create_error(describe_load_error(self.source, error)) from error
