"""The files that `sentence-transformers` adds to a model: its modules, prompt and casing."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from mmedge.train.encoders.pooling import OutputLayerConfig, PoolingConfig
from mmedge.train.encoders.repository import CONFIG_FILE, MODULES_FILE, ModelRepository

_TRANSFORMER_CONFIG_FILES = [
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
_MODEL_CONFIG_FILE = "config_sentence_transformers.json"
# Before version 5, each mode is a boolean `pooling_mode_<key>`. Their outputs are in this order.
_MODES_BY_FLAG = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}


@dataclass(frozen=True)
class InputConfig:
    """The defaults are those of a model without such files."""

    prompt: str = ""
    is_lowercased: bool = False
    max_length: int | None = None


def read_transformer_subdirectory(repository: ModelRepository) -> str:
    if repository.find_file(CONFIG_FILE, is_required=True):
        return ""
    with _report_malformed_files(repository):
        modules = _list_modules(repository)
    return modules[0][1] if modules else ""


def read_input_config(repository: ModelRepository) -> InputConfig:
    with _report_malformed_files(repository):
        if not _list_modules(repository):
            return InputConfig()
        names = (str(PurePosixPath(repository.subdirectory, n)) for n in _TRANSFORMER_CONFIG_FILES)
        config: dict[str, Any] = next(filter(None, map(repository.read_json, names)), {})
        model_config = repository.read_json(_MODEL_CONFIG_FILE) or {}
        prompt_name = model_config.get("default_prompt_name")
        max_length = config.get("max_seq_length")
        return InputConfig(
            prompt=(model_config["prompts"][prompt_name] or "") if prompt_name else "",
            is_lowercased=bool(config.get("do_lower_case")),
            max_length=max_length and int(max_length),
        )


def read_pooling_config(repository: ModelRepository) -> PoolingConfig | None:
    """Returns None for a plain `transformers` model. `prompt_length` is left at 0."""
    with _report_malformed_files(repository):
        if not (modules := _list_modules(repository)):
            return None
        class_names = [class_name for class_name, _ in modules]
        has_known_layers = set(class_names[2:]) <= {"Dense", "Normalize"}
        if class_names[:2] != ["Transformer", "Pooling"] or not has_known_layers:
            raise repository.create_error(
                f"{MODULES_FILE} lists {', '.join(class_names)}. Expected Transformer and Pooling, "
                "then any Dense and Normalize modules."
            )
        config = _read_module_config(repository, modules[1][1])
        flagged = [
            mode for key, mode in _MODES_BY_FLAG.items() if config.get(f"pooling_mode_{key}")
        ]
        modes: Any = config.get("pooling_mode") or flagged or ["mean"]
        return PoolingConfig(
            modes=modes if isinstance(modes, list) else [modes],
            includes_prompt=config.get("include_prompt", True),
            layers=[_read_output_layer(repository, *module) for module in modules[2:]],
            max_width=(repository.read_json(_MODEL_CONFIG_FILE) or {}).get("truncate_dim"),
        )


def _list_modules(repository: ModelRepository) -> list[tuple[str, str]]:
    """List each module's class name and subdirectory."""
    modules = repository.read_json(MODULES_FILE) or []
    return [(module["type"].rpartition(".")[2], module["path"]) for module in modules]


def _read_module_config(repository: ModelRepository, subdirectory: str) -> dict[str, Any]:
    name = f"{subdirectory}/config.json"
    if (config := repository.read_json(name)) is None:
        raise repository.create_error(f"{name} is missing, and {MODULES_FILE} refers to it.")
    return dict(config)


def _read_output_layer(
    repository: ModelRepository, class_name: str, subdirectory: str
) -> OutputLayerConfig:
    if class_name == "Normalize":
        return OutputLayerConfig(subdirectory=None, activation="Normalize")
    config = _read_module_config(repository, subdirectory)
    tensor_names = {config.get(f"module_{port}_name") for port in ("input", "output")}
    if config.get("use_residual") or not tensor_names <= {None, "sentence_embedding"}:
        raise repository.create_error(
            f"{subdirectory} is residual or applies to tokens. Expected a plain Dense module."
        )
    activation = config.get("activation_function", "Tanh").rpartition(".")[2]
    return OutputLayerConfig(subdirectory=subdirectory, activation=activation)


@contextmanager
def _report_malformed_files(repository: ModelRepository) -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        reason = " ".join(f"{type(error).__name__}: {error}".splitlines()[:3])
        raise repository.create_error(
            f"Its sentence-transformers configuration is invalid or unsupported ({reason})."
        ) from error
