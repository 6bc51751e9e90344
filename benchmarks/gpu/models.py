"""What the GPU benchmark runs: a synthetic table, and models on encoders with random weights.

Random weights cost the same time as trained ones, and need no download.
"""

import copy
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import mmedge
from mmedge.export.budget.cascade.calibrated_head import CalibratedHead
from mmedge.runtime.bundle.spec import Pass
from mmedge.runtime.pipeline import Pipeline
from mmedge.runtime.tables.row_parsing import iter_parsed_batches
from mmedge.runtime.tables.table_reader import TableReader
from mmedge.train.encoders.pruning import build_pruning_config, prune_encoder
from mmedge.train.stage import HEAD
from mmedge.train.tasks import create_task_loss
from mmedge.train.torch_backend.backend import create_torch_model

NUMBERS, CATEGORIES = [f"x{i}" for i in range(8)], [f"c{i}" for i in range(4)]
TRAINING_ROWS = 128


@dataclass(frozen=True)
class BenchmarkSize:
    layers: int
    width: int
    vocabulary_size: int
    tokens: int
    pixels: int
    photo: tuple[int, int]
    rows: int
    batches: tuple[int, int]
    seconds: float  # Per contender and round.


# roberta-base, ViT-B/16
FULL = BenchmarkSize(12, 768, 50_265, 128, 224, (640, 480), 512, (1, 64), 0.3)
SMALL = BenchmarkSize(2, 64, 300, 32, 64, (80, 60), 24, (1, 8), 0.005)

# Plans that `--max-drop 1` chose on public data, on a CPU (docs/benchmarks.md). A pass is the share
# of rows that reach it, and the encoders that it runs, each with its share of the layers and of an
# image's side. Every pass has the other branches too.
UNPRUNED = (1, 1)
PLANS = {
    "magnum": [
        (1, {"text": (2 / 12, 1), "image": (1, 6 / 14)}),
        (0.4, {"image": (1, 9 / 14)}),
        (0.06, {"image": UNPRUNED}),
    ],
    "gfun": [
        (1, {}),
        (0.13, {"image": (1, 5 / 16)}),
        (0.04, {"text": UNPRUNED, "image": (1, 5 / 16)}),
    ],
    "confu": [(1, {"text": (1 / 6, 1), "image": (1, 2 / 7)})],
}


def save_encoders(directory, size):
    torch.manual_seed(0)
    shape = {"num_hidden_layers": size.layers, "hidden_size": size.width}
    shape |= {"num_attention_heads": size.width // 64, "intermediate_size": 4 * size.width}
    text = transformers.RobertaConfig(
        **shape, vocab_size=size.vocabulary_size, max_position_embeddings=514
    )
    transformers.AutoModel.from_config(text).save_pretrained(directory / "text")
    special = {"bos": "<s>", "pad": "<pad>", "eos": "</s>", "unk": "<unk>"}
    words = [*special.values(), *(f"w{i}" for i in range(len(special), size.vocabulary_size))]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    special_tokens = {f"{name}_token": token for name, token in special.items()}
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, **special_tokens
    ).save_pretrained(directory / "text")
    image = transformers.ViTConfig(**shape, image_size=size.pixels, patch_size=16)
    transformers.AutoModel.from_config(image).save_pretrained(directory / "image")
    square = {"height": size.pixels, "width": size.pixels}
    transformers.ViTImageProcessorPil(size=square).save_pretrained(directory / "image")


def write_rows(directory, size):
    """Distinct rows. Each text has the maximum length, and each photo is a noisy JPEG file."""
    rng, rows = np.random.default_rng(0), []
    noise = rng.integers(24, size=(*size.photo[::-1], 3), dtype=np.uint8)
    for i in range(TRAINING_ROWS + size.rows):
        patches = Image.fromarray(rng.integers(232, size=(12, 16, 3), dtype=np.uint8))
        photo = Image.fromarray(np.asarray(patches.resize(size.photo)) + noise)
        photo.save(directory / f"{i}.jpg", quality=85)
        words = 4 + rng.zipf(1.2, size.tokens) % (size.vocabulary_size - 4)
        row = {"text": " ".join(f"w{word}" for word in words), "image": str(directory / f"{i}.jpg")}
        row |= {name: rng.normal() for name in NUMBERS}
        row |= {name: "abcde"[rng.integers(5)] for name in CATEGORIES}
        rows.append(row | {"language": ("en", "de")[i // 4 % 2], "label": "wxyz"[i % 4]})
    return rows[:TRAINING_ROWS], rows[TRAINING_ROWS:]


def train_checkpoint(method, rows, directory, size, device):
    """One epoch, so that the heads' confidence varies between rows."""
    columns, options = {
        "magnum": ([*NUMBERS, *CATEGORIES], {"preset": "paper", "category": CATEGORIES}),
        "gfun": (["language"], {"language": "language"}),
        "confu": (NUMBERS[:1], {"batch_size": 32}),
    }[method]
    table = [{name: row[name] for name in ("text", "image", *columns, "label")} for row in rows]
    options |= {"text": "text", "image": "image", "max_tokens": size.tokens, "epochs": 1}
    options |= {"text_encoder": directory / "text", "image_encoder": directory / "image"}
    output = directory / f"{method}.ckpt"
    return mmedge.train_model(
        table, output, model=method, label="label", device=device, resume=True, **options
    )


def parse_batches(spec, rows, batch_size):
    return [
        row_batch
        for _, row_batch in iter_parsed_batches(TableReader(rows), spec.columns, batch_size)
    ]


def replay_plan(checkpoint, rows, device, precision):
    """The method's plan on this checkpoint, and the share of `rows` that reaches each pass."""
    spec, plan = checkpoint.metadata.spec, PLANS[checkpoint.metadata.spec.method]
    branches, stages, passes = {}, {}, []
    for pass_index, (_, encoders) in enumerate(plan):
        slots = []
        for source in spec.branches:
            shares = encoders.get(source.recipe.kind) if source.has_encoder else UNPRUNED
            if shares and (source.name, shares) not in branches:
                name = f"{source.name}_{pass_index}"
                branches[source.name, shares], branch_stages = _prune_branch(
                    checkpoint, source, name, shares
                )
                stages |= branch_stages
            slots.append(shares and branches[source.name, shares].name)
        head = CalibratedHead(
            copy.deepcopy(checkpoint.stages[HEAD]), slots, create_task_loss(spec.label)
        )
        stages[f"head_{pass_index}"] = head
        passes.append(Pass(branches=[*filter(None, slots)], head=f"head_{pass_index}"))
    update = {"branches": [*branches.values()], "passes": passes, "embeddings": []}
    spec = spec.model_copy(update=update)
    backend = create_torch_model(
        checkpoint.directory, spec, stages, device, precision
    ).pipeline.backend

    def build_pipeline(selected_passes):
        return Pipeline(
            spec.model_copy(update={"passes": selected_passes}), checkpoint.directory, backend
        )

    (row_batch,) = parse_batches(spec, rows, len(rows))
    is_reached = np.ones(len(rows), bool)
    pass_shares = [1.0]
    for pass_index, (share, _) in enumerate(plan[1:]):
        margins = spec.label.compute_confidence(
            build_pipeline([passes[pass_index]]).run(row_batch).outputs
        )
        threshold = float(np.quantile(margins[is_reached], min(1, share / is_reached.mean())))
        passes[pass_index] = passes[pass_index].model_copy(update={"threshold": threshold})
        is_reached &= margins < threshold
        pass_shares.append(float(is_reached.mean()))
    return mmedge.Model(checkpoint.directory, build_pipeline(passes)), pass_shares


def _prune_branch(checkpoint, source, name, shares):
    config = build_pruning_config(checkpoint.stages[source.stages[0]], source.recipe, *shares)
    copy_stage = partial(prune_encoder, config=config) if config else copy.deepcopy
    stages = {
        f"{name}_{stage_name}": copy_stage(checkpoint.stages[stage_name])
        for stage_name in source.stages
    }
    recipe = config.recipe if config else source.recipe
    return source.model_copy(update={"name": name, "recipe": recipe, "stages": [*stages]}), stages
