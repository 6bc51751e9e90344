"""Small encoders with random weights, saved as `transformers` saves real ones."""

import json
import string

import sentencepiece
import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from tests.support.glami import CLASS_WORDS

WORDS = (
    "please hurry needed by tomorrow this is urgent deliver it today no rush next week fine take "
    "your time any day will do ring twice leave at the door gift mind dog use side gate"
)
LETTERS = string.ascii_lowercase + string.digits
VOCABULARY = [
    *("[CLS]", "[PAD]", "[SEP]", "[UNK]", ",", "."),
    *WORDS.split(),
    *LETTERS,
    *(f"##{letter}" for letter in LETTERS),
]
SIZES = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 64,
}
TEXT = SIZES | {"vocab_size": len(VOCABULARY), "max_position_embeddings": 40, "pad_token_id": 1}
IMAGE = SIZES | {"image_size": 32, "patch_size": 8}
ONE_LAYER = {"num_hidden_layers": 1}  # Tracing time is proportional to the layer count.
MODERNBERT = {
    "local_attention": 8,
    "bos_token_id": 0,
    "cls_token_id": 0,
    "eos_token_id": 2,
    "sep_token_id": 2,
}
CONFIGS = {
    "bert-shallow": lambda: transformers.BertConfig(**TEXT | ONE_LAYER),
    "bert": lambda: transformers.BertConfig(**TEXT),
    "roberta": lambda: transformers.RobertaConfig(**TEXT),
    "xlm-roberta": lambda: transformers.XLMRobertaConfig(**TEXT),
    "camembert": lambda: transformers.CamembertConfig(**TEXT),
    "distilbert": lambda: transformers.DistilBertConfig(**TEXT, hidden_dim=64),
    "electra": lambda: transformers.ElectraConfig(**TEXT, embedding_size=32),
    "electra-factorized": lambda: transformers.ElectraConfig(**TEXT, embedding_size=16),
    "electra-shallow": lambda: transformers.ElectraConfig(**TEXT | ONE_LAYER, embedding_size=16),
    "modernbert": lambda: transformers.ModernBertConfig(
        **TEXT | MODERNBERT | {"num_hidden_layers": 3}  # A global layer, then two sliding ones.
    ),
    "modernbert-shallow": lambda: transformers.ModernBertConfig(
        **TEXT | MODERNBERT, layer_types=["sliding_attention", "full_attention"]
    ),
    "albert": lambda: transformers.AlbertConfig(**TEXT | ONE_LAYER, embedding_size=16),
    "fnet": lambda: transformers.FNetConfig(**TEXT | ONE_LAYER),
    "convbert": lambda: transformers.ConvBertConfig(**TEXT | ONE_LAYER, embedding_size=32),
    "mpnet": lambda: transformers.MPNetConfig(**TEXT | ONE_LAYER),
    "deberta-v2": lambda: transformers.DebertaV2Config(
        **TEXT | ONE_LAYER, relative_attention=True, pos_att_type=["p2c", "c2p"], position_buckets=8
    ),
    "deberta-v3": lambda: transformers.DebertaV2Config(
        **TEXT | ONE_LAYER | {"vocab_size": 80, "pad_token_id": 0},
        relative_attention=True,
        pos_att_type=["p2c", "c2p"],
        position_buckets=8,
        position_biased_input=False,
        share_att_key=True,
        norm_rel_ebd="layer_norm",
    ),
    "clip-pair": lambda: transformers.CLIPConfig(
        text_config=TEXT, vision_config=IMAGE, projection_dim=16
    ),
    "whisper": lambda: transformers.WhisperConfig(
        d_model=32,
        encoder_layers=2,
        decoder_layers=1,
        encoder_attention_heads=2,
        decoder_attention_heads=2,
        encoder_ffn_dim=64,
        decoder_ffn_dim=8,
        max_source_positions=100,
    ),
    "vit": lambda: transformers.ViTConfig(**IMAGE),
    "dinov2": lambda: transformers.Dinov2Config(**IMAGE | {"image_size": 56}),
    "clip": lambda: transformers.CLIPVisionConfig(**IMAGE),
    "siglip": lambda: transformers.SiglipVisionConfig(**IMAGE, vision_use_head=False),
    "siglip-pair": lambda: transformers.SiglipConfig(
        text_config=TEXT | ONE_LAYER, vision_config=IMAGE | ONE_LAYER
    ),
}


def save_encoder(family, directory):
    torch.manual_seed(0)
    config = CONFIGS[family]()
    model = transformers.AutoModel.from_config(config)
    with torch.no_grad():  # Initial biases are 0 and norm weights 1, hiding a mapping error.
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * 0.1
    model.save_pretrained(directory)
    if family == "deberta-v3":
        _save_sentencepiece(directory)
    elif hasattr(config, "patch_size") or hasattr(config, "vision_config"):
        _build_image_processor(family).save_pretrained(directory)
    elif family != "whisper":
        _build_tokenizer().save_pretrained(directory)
    return directory


def update_json(path, **fields):
    """Create the file if necessary."""
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | fields))


def _build_image_processor(family):
    square = {"height": 32, "width": 32}
    if family in ("vit", "siglip", "siglip-pair"):
        return transformers.ViTImageProcessorPil(size=square)
    processor_class = (
        transformers.BitImageProcessorPil
        if family == "dinov2"
        else transformers.CLIPImageProcessorPil
    )
    return processor_class(
        size={"shortest_edge": 36 if family == "dinov2" else 32}, crop_size=square
    )


def _save_sentencepiece(directory):
    """Like mDeBERTa-v3, save an spm.model and no tokenizer.json."""
    special_tokens = {"pad": "[PAD]", "bos": "[CLS]", "eos": "[SEP]", "unk": "[UNK]"}
    with (directory / "spm.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(
                [*LETTERS, *(word for words in CLASS_WORDS.values() for word in words)]
            ),
            model_writer=file,
            vocab_size=75,
            hard_vocab_limit=False,
            minloglevel=2,
            **{f"{name}_id": i for i, name in enumerate(special_tokens)},
            **{f"{name}_piece": piece for name, piece in special_tokens.items()},
        )
    (directory / "tokenizer_config.json").write_text(
        '{"do_lower_case": false, "vocab_type": "spm"}'
    )


def _build_tokenizer():
    ids = {token: i for i, token in enumerate(VOCABULARY)}
    tokenizer = Tokenizer(models.WordPiece(ids, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    special_tokens = {f"{name}_token": f"[{name.upper()}]" for name in ("cls", "pad", "sep", "unk")}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special_tokens)
