"""The methods as their authors run them: transformers and PyTorch Geometric, eager, in FP32.

Batches are padded in arrival order. The weights are the checkpoint's, with the adapters already
merged. Modules of negligible cost are the checkpoint's: column networks, term views, the small
audio encoder and heads.
"""

import io

import numpy as np
import torch
import transformers
from PIL import Image

from benchmarks.baselines.runtimes.geometric import EdgePooling, GATv2Conv
from mmedge.runtime.preprocessing.buckets import SINGLE_BUCKET
from mmedge.runtime.tables.row_parsing import iter_parsed_batches
from mmedge.runtime.tables.table_reader import TableReader
from mmedge.train.checkpoint import open_checkpoint
from mmedge.train.encoders.families import FAMILIES
from mmedge.train.encoders.lora import add_adapters
from mmedge.train.encoders.prompted import count_prompts, prepend_prompts
from mmedge.train.methods.magnum.compressor import Compressor
from mmedge.train.stage import to_tensors


def build_row_index(is_present):
    return np.arange(1, len(is_present) + 1) * is_present


def load_reference_model(source, encoder):
    model = transformers.AutoModel.from_pretrained(source).eval().requires_grad_(False)
    model.pooler = None
    reference_weights = FAMILIES[model.config.model_type].weight_map.rename_weights(
        model.state_dict()
    )
    for name, weight in encoder.layers.blocks.state_dict().items():
        reference_weights[name].copy_(weight)
    for name in (
        name for name in reference_weights if ".scale" in name
    ):  # mmedge folds them into weights.
        reference_weights[name].fill_(1)
    model.embeddings.register_forward_hook(
        lambda module, inputs, x: prepend_prompts(encoder.prompts, x)
    )
    return model


def build_text_encoder(source, recipe, encoder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    model, prompt_count = load_reference_model(source, encoder), count_prompts(encoder.prompts)

    def run(rows):
        cells = ([row[name] for name in recipe.columns if row[name]] for row in rows)
        texts = [(tokenizer.sep_token * len(recipe.separator)).join(row) for row in cells]
        batch = tokenizer(
            texts, padding=True, truncation=True, max_length=recipe.max_tokens, return_tensors="pt"
        )
        mask = torch.nn.functional.pad(batch.attention_mask, (prompt_count, 0), value=1)
        hidden = model(batch.input_ids, attention_mask=mask).last_hidden_state
        mean = (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return hidden[:, : prompt_count + 1] if prompt_count else mean, build_row_index(
            [bool(text) for text in texts]
        )

    run.model = model
    return run


def build_image_encoder(source, recipe, encoder):
    size = {"height": recipe.size, "width": recipe.size}
    processor = transformers.AutoImageProcessor.from_pretrained(source)
    model = load_reference_model(source, encoder)

    def open_on_white(cell):
        image = Image.open(io.BytesIO(cell["bytes"]) if isinstance(cell, dict) else cell).convert(
            "RGBA"
        )
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")

    def run(rows):
        images = [open_on_white(row[recipe.column]) for row in rows]
        batch = processor(images, size=size, do_center_crop=False, return_tensors="pt")
        hidden = model(**batch).last_hidden_state
        if encoder.prompts is None:
            return torch.cat([hidden[:, 0], hidden[:, 1:].mean(1)], 1), build_row_index(
                [1] * len(rows)
            )
        return hidden[:, : len(encoder.prompts) + 1], build_row_index([1] * len(rows))

    run.model = model
    return run


def pad_and_concat(arrays):
    """Pad the arrays to the longest, and concatenate them into one batch."""
    shape = np.max([array.shape[1:] for array in arrays], axis=0)
    pads = ([(0, 0), *((0, padding) for padding in shape - array.shape[1:])] for array in arrays)
    return np.concatenate([np.pad(a, pad) for a, pad in zip(arrays, pads, strict=True)])


def build_preprocessor(columns, recipe, checkpoint_directory):
    columns = [c for c in columns if c.name in recipe.input_columns]
    preprocessor = recipe.load_preprocessor(checkpoint_directory)

    def run(rows):
        _, batch = next(iter_parsed_batches(TableReader(rows), columns, len(rows)))
        prepared = preprocessor.prepare_inputs(batch, SINGLE_BUCKET)
        arrays = {
            name: pad_and_concat([b[name] for b in prepared.buckets])
            for name in prepared.buckets[0]
        }
        return to_tensors(arrays, "cpu").values(), prepared.index

    return run


class GeometricCompressor(torch.nn.Module):
    def __init__(self, stage, compressor):
        super().__init__()
        width, self.k = len(compressor.query), compressor.k
        self.project, self.pool = stage.project, EdgePooling(width)
        self.attention = GATv2Conv(width, width, add_self_loops=False)
        self.requires_grad_(False).eval()
        self.pool.lin.weight[0, :width] = stage.score.weight[0]
        self.attention.lin_l.weight.copy_(stage.transform.weight)
        self.attention.lin_l.bias.zero_()
        self.attention.lin_r.bias.copy_(compressor.query)  # The virtual node itself is zero.
        self.attention.att.copy_(compressor.attention)
        self.attention.bias.copy_(compressor.bias)

    def forward(self, hidden):
        nodes = self.project(hidden)
        (row_count, node_count, width), device = nodes.shape, nodes.device
        k, row_indices = min(self.k, node_count - 1), torch.arange(row_count, device=device)
        distances = torch.cdist(nodes, nodes) + torch.eye(node_count, device=device) * 1e9
        sources = distances.topk(k, largest=False).indices + row_indices[:, None, None] * node_count
        targets = torch.arange(row_count * node_count, device=device).repeat_interleave(k)
        edges = torch.stack([sources.flatten(), targets])
        graph = row_indices.repeat_interleave(node_count)
        merged, _, graph, _ = self.pool(nodes.flatten(0, 1), edges, graph)
        graph = torch.cat([graph, row_indices])
        complete = (graph[:, None] == graph).fill_diagonal_(False).nonzero().T
        return self.attention(torch.cat([merged, nodes.new_zeros(row_count, width)]), complete)[
            -row_count:
        ]


def build_pooling(branch, first_stage, second_stage=None):
    """The function from an encoder's outputs, or preprocessed inputs, to the branch's vectors."""
    if not isinstance(second_stage, Compressor):
        pooled = (lambda x: x) if branch.has_encoder else lambda x: first_stage(*x)[0]
        return lambda x: second_stage(pooled(x))[0] if second_stage else pooled(x)
    geometric = GeometricCompressor(first_stage, second_stage)
    return geometric if branch.has_encoder else lambda x: geometric(first_stage.encoder(*x))


class PaperStack:
    def __init__(self, checkpoint_directory):
        checkpoint = open_checkpoint(checkpoint_directory)
        self.spec, self.stages = checkpoint.metadata.spec, checkpoint.stages
        self.branches = []
        for branch in self.spec.branches:
            first_stage, *later_stages = (checkpoint.stages[name] for name in branch.stages)
            if branch.has_encoder:
                build_encoder = (
                    build_text_encoder if branch.recipe.kind == "text" else build_image_encoder
                )
                source = checkpoint.metadata.encoders[branch.name].source
                encode = build_encoder(source, branch.recipe, first_stage.encoder)
            else:
                encode = build_preprocessor(self.spec.columns, branch.recipe, checkpoint_directory)
            self.branches.append((encode, build_pooling(branch, first_stage, *later_stages)))

    def _encode_batches(self, rows, batch_size):
        for offset in range(0, len(rows), batch_size):
            inputs = {}
            for branch, (encode, pool) in zip(self.spec.branches, self.branches, strict=True):
                hidden, index = encode(rows[offset : offset + batch_size])
                inputs[f"{branch.name}_vectors"] = pool(hidden)
                inputs[f"{branch.name}_index"] = torch.tensor(index)
            yield inputs

    @torch.inference_mode()
    def predict(self, rows, batch_size):
        label, head = self.spec.label, self.stages["head"]
        outputs = [
            head.run(inputs)["probabilities"] for inputs in self._encode_batches(rows, batch_size)
        ]
        return [label.classes[i] for i in label.predict_labels(torch.cat(outputs).numpy())]

    def build_trainer(self, rank):
        """For MAGNUM: one epoch, with the trainable parameters of mmedge's edge preset."""
        head, parameters = self.stages["head"], []
        for branch, (encode, pool) in zip(self.spec.branches, self.branches, strict=True):
            first_stage = self.stages[branch.stages[0]]
            if branch.has_encoder:
                add_adapters(encode.model, rank)
                parameters += [p for p in encode.model.parameters() if p.requires_grad]
                parameters += [first_stage.encoder.prompts, *pool.parameters()]
            else:
                parameters += first_stage.parameters()
        parameters = [p.requires_grad_() for p in (*parameters, *head.parameters())]
        optimizer = torch.optim.AdamW(parameters, 1e-4)

        def train(rows, labels, batch_size):
            for inputs, batch_labels in zip(
                self._encode_batches(rows, batch_size), labels.split(batch_size), strict=True
            ):
                optimizer.zero_grad()
                logits = head.compute_logits(*(inputs[name] for name in head.inputs))
                torch.nn.functional.cross_entropy(logits, batch_labels).backward()
                optimizer.step()

        return train

    @torch.inference_mode()
    def embed(self, rows, batch_size):
        stages = [self.stages[embedding.stage] for embedding in self.spec.embeddings]
        outputs = [
            torch.cat([stage.run(inputs)["embedding"] for stage in stages], 1)
            for inputs in self._encode_batches(rows, batch_size)
        ]
        return torch.cat(outputs).numpy()
