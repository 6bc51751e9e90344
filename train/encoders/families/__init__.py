"""The encoder families. A new architecture also needs a subclass of `EncoderFamily`."""

from mmedge.train.encoders.families.base import EncoderFamily
from mmedge.train.encoders.families.bert import BertFamily
from mmedge.train.encoders.families.generic import GenericImageFamily, GenericTextFamily
from mmedge.train.encoders.families.modernbert import ModernBertFamily
from mmedge.train.encoders.families.vit import ViTFamily
from mmedge.train.encoders.families.whisper import WhisperFamily

# Keyed by the `model_type` in config.json.
FAMILIES: dict[str, EncoderFamily] = {
    "bert": BertFamily(),
    "distilbert": BertFamily(),
    "electra": BertFamily(),
    "roberta": BertFamily(),
    "camembert": BertFamily(),
    "xlm-roberta": BertFamily(),
    "modernbert": ModernBertFamily(),
    "vit": ViTFamily(),
    "dinov2": ViTFamily(),
    "clip_vision_model": ViTFamily(),
    "clip": ViTFamily(model_class="CLIPVisionModel"),
    "siglip": GenericImageFamily(model_class="SiglipVisionModel"),
    "whisper": WhisperFamily(),
    "generic-text": GenericTextFamily(),
    "generic-image": GenericImageFamily(),
}

# By column kind: the fallback for a model that has no entry, or that its entry does not support.
GENERIC_FAMILY_NAMES = {"text": "generic-text", "image": "generic-image", "video": "generic-image"}
