"""An encoder that cannot be used is refused with its real cause. The hub is a mock transport."""

import json
import shutil
import time

import httpx2
import huggingface_hub
import pytest
import transformers
from huggingface_hub.utils._http import default_client_factory

from mmedge import MmedgeError
from mmedge.train.encoders.families.base import PreprocessingOptions
from mmedge.train.encoders.loading import SourcePin, load_pretrained
from mmedge.train.encoders.repository import ModelRepository
from tests.support.tiny_encoders import VOCABULARY, update_json

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


def add_token(directory):
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    tokenizer.add_tokens("zebracorp")
    tokenizer.save_pretrained(directory)


def use_python_tokenizer(directory):
    (directory / "tokenizer.json").unlink()
    (directory / "vocab.txt").write_text("\n".join(VOCABULARY))
    config = {"tokenizer_class": "BertJapaneseTokenizer", "word_tokenizer_type": "basic"}
    (directory / "tokenizer_config.json").write_text(json.dumps(config))


def use_remote_code(directory):
    update_json(directory / "config.json", model_type="new", auto_map={"AutoConfig": "code.Config"})


def write_file(name, content):
    return lambda directory: (directory / name).write_text(content)


def write_modules(*class_names):
    modules = [
        {"path": f"{i}_{name}" if i else "", "type": name} for i, name in enumerate(class_names)
    ]
    return write_file("modules.json", json.dumps(modules))


DAMAGES = {
    "Git LFS pointers in place of model.safetensors": write_file("model.safetensors", LFS_POINTER),
    "Git LFS pointers in place of tokenizer.json": write_file("tokenizer.json", LFS_POINTER),
    "weights file is damaged": write_file("model.safetensors", "truncated"),
    "not a valid JSON": write_file("config.json", "{"),
    "has no config.json": lambda directory: (directory / "config.json").unlink(),
    "config.json implies": lambda directory: update_json(directory / "config.json", vocab_size=7),
    "'zebracorp' with id": add_token,
    "BertJapaneseTokenizer, runs only in Python": use_python_tokenizer,
    "trust_remote_code": use_remote_code,
    "modules.json lists Transformer, LSTM": write_modules("Transformer", "LSTM"),
    "1_Pooling/config.json is missing": write_modules("Transformer", "Pooling"),
    "configuration is invalid": write_file("modules.json", "[1]"),
    "does not exist": shutil.rmtree,
}


@pytest.mark.parametrize("expected", DAMAGES)
def test_a_damaged_directory_is_refused_with_the_cause(expected, encoder, tmp_path):
    DAMAGES[expected](directory := shutil.copytree(encoder("bert"), tmp_path / "encoder"))
    with pytest.raises(MmedgeError, match=expected):
        pretrained = load_pretrained(SourcePin(source=str(directory)), "text")
        pretrained.build_preprocessor(PreprocessingOptions(["column"], tmp_path))


@pytest.fixture
def mock_hub(monkeypatch, tmp_path):
    """Return a function that makes every hub request get one response, or fail to connect."""

    def set_response(status_code, error_code=None):
        def respond(request):
            if status_code is None:
                raise httpx2.ConnectError("Connection refused")
            return httpx2.Response(status_code, headers={"X-Error-Code": error_code or ""})

        transport = httpx2.MockTransport(respond)
        huggingface_hub.set_client_factory(lambda: httpx2.Client(transport=transport))

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # The client's retries back off.
    yield set_response
    huggingface_hub.set_client_factory(default_client_factory)


@pytest.mark.parametrize(
    ("status_code", "error_code", "expected"),
    [
        (401, "GatedRepo", "It is gated"),
        (401, "RepoNotFound", "no such directory, and the hub has no public model"),
        (404, "RevisionNotFound", "no longer has the revision"),
        (404, "EntryNotFound", "has no config.json"),
        (403, None, "HTTP 403"),
        (429, None, "rate limit"),
        (503, None, "HTTP 503: the hub is unavailable"),
        (None, None, "is unreachable: Connection refused"),
    ],
)
def test_each_hub_failure_has_its_own_message(status_code, error_code, expected, mock_hub):
    mock_hub(status_code, error_code)
    with pytest.raises(MmedgeError, match=expected):
        load_pretrained(SourcePin(source="owner/model"), "text")


def test_offline_mode_is_named_for_a_model_that_is_not_cached(mock_hub, monkeypatch):
    mock_hub(None)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(MmedgeError, match="HF_HUB_OFFLINE is set"):
        load_pretrained(SourcePin(source="owner/model"), "text")


def test_an_optional_file_is_absent_after_a_mirrors_404_but_not_after_a_503(mock_hub):
    mock_hub(404)
    assert ModelRepository("owner/model", "0" * 40).read_json("modules.json") is None
    mock_hub(503)
    with pytest.raises(MmedgeError, match="HTTP 503"):
        ModelRepository("owner/model", "0" * 40).read_json("modules.json")
