import copy

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from mmedge import MmedgeError
from mmedge.runtime.media.references import InMemoryImage
from mmedge.train.encoders.families import FAMILIES
from mmedge.train.encoders.families.base import PreprocessingOptions
from mmedge.train.encoders.families.vit import ViTEncoder
from mmedge.train.encoders.half_precision import convert_encoders_to_half
from mmedge.train.encoders.loading import SourcePin, load_pretrained
from mmedge.train.encoders.lora import add_adapters, fold_adapters
from mmedge.train.encoders.pretrained import find_backbone_parameters, get_lr_multipliers
from mmedge.train.encoders.prompted import TextEncoder
from mmedge.train.encoders.pruning import list_pruning_configs, prune_encoder
from mmedge.train.encoders.sequences import SequenceEncoder
from mmedge.train.encoders.transformers_encoder import TransformersTextEncoder

BERT_FAMILIES = [
    "bert",
    "roberta",
    "xlm-roberta",
    "camembert",
    "distilbert",
    "electra",
    "electra-factorized",
]


@pytest.fixture
def build_encoder(encoder, tmp_path):
    """Return a function that builds a tiny encoder's module and recipe."""

    def build(family, kind, prompt_count=8, lora_rank=0):
        pretrained = load_pretrained(SourcePin(source=str(encoder(family))), kind)
        options = PreprocessingOptions(["column"], tmp_path, center_crop=True)
        recipe = pretrained.build_preprocessor(options)
        return pretrained.build_encoder(recipe, prompt_count, lora_rank), recipe

    return build


def prepend_prompts(module, prompts):
    module.register_forward_hook(
        lambda module, inputs, x: torch.cat([prompts.expand(len(x), -1, -1), x], 1)
    )


def assert_outputs_and_gradients_close(actual, expected, prompts):
    torch.testing.assert_close(actual, expected, atol=5e-5, rtol=1e-4)
    direction = torch.randn_like(actual)
    gradients = [torch.autograd.grad(y, prompts, direction) for y in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("family", BERT_FAMILIES)
def test_a_bert_family_equals_transformers(family, encoder, build_encoder):
    oracle = transformers.AutoModel.from_pretrained(encoder(family))
    module, _ = build_encoder(family, "text")
    assert isinstance(module, TextEncoder)
    prepend_prompts(getattr(oracle, "embeddings_project", oracle.embeddings), module.prompts)
    tokens, lengths = torch.randint(2, 60, (3, 17)), torch.tensor([17, 2, 9])
    expected = [
        oracle(row[None, :length]).last_hidden_state[:, :9]
        for row, length in zip(tokens, lengths, strict=True)
    ]
    assert_outputs_and_gradients_close(module(tokens, lengths), torch.cat(expected), module.prompts)


@pytest.mark.parametrize("lengths", [[2], [40], [17, 2, 9], [5, 33, 40, 6, 12]])
def test_modernbert_without_prompts_equals_transformers(lengths, encoder, build_encoder):
    oracle = transformers.AutoModel.from_pretrained(encoder("modernbert"))
    module, _ = build_encoder("modernbert", "text", prompt_count=0)
    tokens = torch.randint(2, 60, (len(lengths), max(lengths)))
    outputs = module(tokens, torch.tensor(lengths))
    for actual, row, length in zip(outputs, tokens, lengths, strict=True):
        expected = oracle(row[None, :length]).last_hidden_state[0]
        torch.testing.assert_close(actual[:length], expected, atol=5e-5, rtol=1e-4)


@pytest.mark.parametrize("lengths", [[40], [17, 2, 9]])
def test_modernbert_prompts_are_global_tokens_at_position_zero(lengths, encoder, build_encoder):
    oracle = transformers.AutoModel.from_pretrained(encoder("modernbert"))
    module, _ = build_encoder("modernbert", "text")
    prepend_prompts(oracle.embeddings, module.prompts)
    tokens, expected = torch.randint(2, 60, (len(lengths), max(lengths))), []
    for row, length in zip(tokens, lengths, strict=True):
        is_visible = torch.ones(8 + length, 8 + length, dtype=torch.bool)
        is_visible[8:, 8:] = is_visible[8:, 8:].tril(4).triu(-4)
        is_visible[8] = True  # CLS.
        masks = {"full_attention": None, "sliding_attention": is_visible[None, None]}
        position_ids = torch.tensor([[0] * 8 + [*range(length)]])
        outputs = oracle(row[None, :length], attention_mask=masks, position_ids=position_ids)
        expected.append(outputs.last_hidden_state[:, :9])
    actual = module(tokens, torch.tensor(lengths))
    assert_outputs_and_gradients_close(actual, torch.cat(expected), module.prompts)


@pytest.mark.parametrize("family", BERT_FAMILIES[:2])
def test_the_generic_text_encoder_equals_the_native_one(family, encoder, build_encoder):
    native, _ = build_encoder(family, "text")
    generic = TransformersTextEncoder(
        transformers.AutoModel.from_pretrained(encoder(family)), prompt_count=8
    )
    generic.prompts = native.prompts
    inputs = torch.randint(2, 60, (3, 17)), torch.tensor([17, 2, 9])
    assert_outputs_and_gradients_close(generic(*inputs), native(*inputs), native.prompts)


@pytest.mark.parametrize("family", ["vit", "dinov2", "clip"])
@pytest.mark.parametrize("shape", [(50, 81, 3), (97, 40, 3)])
def test_an_image_family_and_its_preprocessing_equal_transformers(
    family, shape, encoder, build_encoder
):
    module, recipe = build_encoder(family, "image")
    assert isinstance(module, ViTEncoder)
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8))
    pixels = recipe.decode_image(InMemoryImage(image))
    processor = transformers.AutoImageProcessor.from_pretrained(encoder(family))
    expected_pixels = processor(image, do_rescale=False, do_normalize=False).pixel_values[0]
    assert np.abs(np.asarray(expected_pixels, float).transpose(1, 2, 0) - pixels).max() <= 1

    oracle = transformers.AutoModel.from_pretrained(encoder(family))
    prepend_prompts(oracle.pre_layrnorm if family == "clip" else oracle.embeddings, module.prompts)
    normalized = processor(pixels, do_resize=False, do_center_crop=False, return_tensors="pt")
    expected = oracle(**normalized).last_hidden_state[:, :9]
    expected = oracle.post_layernorm(expected) if family == "clip" else expected
    assert_outputs_and_gradients_close(module(torch.tensor(pixels[None])), expected, module.prompts)


@pytest.mark.parametrize("prompt_count", [0, 8])
@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("roberta", "text"),
        ("electra-factorized", "text"),
        ("modernbert", "text"),
        ("mpnet", "text"),
        ("dinov2", "image"),
        ("clip", "image"),
        ("siglip", "image"),
        ("whisper", "audio"),
    ],
)
def test_half_precision_differs_only_by_rounding(family, kind, prompt_count, build_encoder):
    module, _ = build_encoder(family, kind, prompt_count)
    torch.manual_seed(0)
    lengths = torch.tensor([17, 2, 9])
    inputs = {
        "text": (torch.randint(2, 60, (3, 17)), lengths),
        "image": (torch.randint(256, (3, 32, 32, 3)),),
        "audio": (torch.randn(3, 17, 80), lengths),
    }[kind]
    expected, errors = module.requires_grad_(False)(*inputs), []
    for dtype in (torch.float16, torch.bfloat16):
        convert_encoders_to_half(converted := copy.deepcopy(module), dtype)
        errors.append(float((converted(*inputs) - expected).norm() / expected.norm()))
    assert 1e-5 < errors[0] < 2e-3 and 3 * errors[0] < errors[1] < 2e-2


@pytest.mark.parametrize("family", ["electra-factorized", "modernbert"])
def test_a_pruned_encoder_equals_transformers_with_fewer_layers(family, encoder, build_encoder):
    module, recipe = build_encoder(family, "text", prompt_count=0)
    (config,) = list_pruning_configs(module, recipe)
    oracle = transformers.AutoModel.from_pretrained(encoder(family))
    del (oracle.encoder.layer if hasattr(oracle, "encoder") else oracle.layers)[1:]
    tokens = torch.randint(2, 60, (2, 17))
    actual = prune_encoder(module, config)(tokens, torch.tensor([17, 17]))
    torch.testing.assert_close(actual, oracle(tokens).last_hidden_state, atol=5e-5, rtol=1e-4)


def test_folding_adapters_changes_no_output(build_encoder):
    module, _ = build_encoder("bert", "text", prompt_count=4, lora_rank=2)
    inputs = torch.randint(2, 60, (2, 9)), torch.tensor([9, 4])
    untrained = module(*inputs)
    for name, parameter in module.named_parameters():
        if "adapter_out" in name:
            parameter.data.normal_(0, 0.1)
    adapted = module(*inputs)
    fold_adapters(module)
    assert not torch.allclose(adapted, untrained, atol=1e-2)
    assert not any("adapter" in name for name in module.state_dict())
    torch.testing.assert_close(module(*inputs), adapted, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(("family", "expected"), [("bert", 40), ("roberta", 38)])
def test_text_is_truncated_to_the_position_table(family, expected, build_encoder):
    _, recipe = build_encoder(family, "text")
    assert recipe.max_tokens == expected


def test_changed_weights_and_the_wrong_modality_are_rejected(encoder):
    with pytest.raises(MmedgeError, match="changed since training"):
        load_pretrained(SourcePin(source=str(encoder("bert")), sha256="0" * 64), "text")
    for family, kind in [("vit", "text"), ("bert", "image"), ("bert", "audio")]:
        with pytest.raises(MmedgeError, match=f"not a transformer encoder of {kind}"):
            load_pretrained(SourcePin(source=str(encoder(family))), kind)


def test_a_pin_names_its_family_and_an_unknown_one_is_rejected(encoder):
    pin = load_pretrained(SourcePin(source=str(encoder("bert"))), "text").pin
    assert pin.family == "bert"
    with pytest.raises(MmedgeError, match="Upgrade mmedge"):
        load_pretrained(pin.model_copy(update={"family": "future"}), "text")


def test_an_unsupported_activation_falls_back_to_the_generic_family(encoder, tmp_path):
    transformers.AutoModel.from_pretrained(encoder("bert"), hidden_act="silu").save_pretrained(
        tmp_path
    )
    assert (
        load_pretrained(SourcePin(source=str(tmp_path)), "text").family is FAMILIES["generic-text"]
    )


def test_an_adapter_on_small_weights_gets_a_proportional_learning_rate():
    layers = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64))
    for layer, std in zip(layers, (0.07, 0.0035), strict=True):
        layer.requires_grad_(False).weight.normal_(0, std)
    add_adapters(layers, 2)
    expected = {layers[0].adapter_out: 1, layers[1].adapter_out: 0.1}
    assert FAMILIES["vit"].get_lr_multipliers(layers) == pytest.approx(expected, 0.1)


def test_prompts_and_fine_tuned_weights_have_separate_lr_multipliers(build_encoder):
    module, _ = build_encoder("bert", "text")
    module.requires_grad_().layers.blocks[0].up.weight.data.normal_(0, 0.001)
    expected = {name: 0.5 for name, _ in module.named_parameters("encoder")}
    expected |= {f"encoder.layers.blocks.0.up.{name}": 0.05 for name in ("weight", "bias")}
    actual = get_lr_multipliers(module, "encoder", scale=0.5, prompt_scale=10)
    assert actual == pytest.approx(expected | {"encoder.prompts": 10}, 0.1)
    assert find_backbone_parameters(module) == {module.positions, *module.layers.parameters()}


def test_whisper_equals_transformers_on_a_full_length_clip(encoder, build_encoder):
    oracle = transformers.AutoModel.from_pretrained(encoder("whisper")).encoder
    module, _ = build_encoder("whisper", "audio", prompt_count=0)
    frames = torch.randn(2, 200, 80)
    expected = oracle(frames.transpose(1, 2)).last_hidden_state
    actual = module(torch.nn.functional.pad(frames, (0, 0, 0, 8)), torch.tensor([200, 200]))
    torch.testing.assert_close(actual[:, :100], expected, atol=5e-5, rtol=1e-4)


@pytest.mark.parametrize("is_whisper", [False, True])
def test_padding_changes_no_node_of_a_clip(build_encoder, is_whisper):
    module = SequenceEncoder(80, is_audio=True).eval()
    if is_whisper:
        module, _ = build_encoder("whisper", "audio")
    lengths = torch.tensor([1, 2, 7, 30, 45, 48])
    frames = torch.randn(6, 48, 80) * (torch.arange(48) < lengths[:, None])[..., None]
    expected = [
        module(clip[None, :length], length[None])
        for clip, length in zip(frames, lengths, strict=True)
    ]
    torch.testing.assert_close(module(frames, lengths), torch.cat(expected), atol=5e-5, rtol=1e-4)
