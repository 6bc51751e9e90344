"""Counts the kernels in TensorRT's plan for each stage, in FP16 and INT8. It needs no GPU.

With no checkpoint, it trains MAGNUM with the default encoders on a small generated table.
"""

import argparse
import logging
import re
import tempfile
from dataclasses import dataclass
from logging.handlers import BufferingHandler
from pathlib import Path

import numpy as np
import soundfile
import tensorrt_rtx

import mmedge
from mmedge.commands.demo_data import write_parcels
from mmedge.export.bundle.examples import generate_batch, record_stage_calls
from mmedge.export.bundle.stage_writer import BundleSpec, ExportableStage, write_stage
from mmedge.runtime.backends.cuda import tensorrt_library
from mmedge.runtime.backends.cuda.tensorrt_builder import BuildTarget, build_engine
from mmedge.runtime.backends.cuda.tensorrt_profiles import list_profiles
from mmedge.runtime.system.console import format_table
from mmedge.train.checkpoint import open_checkpoint
from mmedge.train.stage import CPU

TARGET = BuildTarget("an RTX 4090", "sm_89", 24 << 30)
NOT_KERNELS = {"signal", "wait", "shape_call"}


@dataclass(frozen=True)
class EnginePlan:
    kernel_names: list[str]

    @property
    def fused_attention_count(self):
        return sum("mha" in name for name in self.kernel_names)


def read_plan(graph, entry, profile):
    """From the builder's verbose log, which has a line for each layer of the engine."""
    logger, handler = tensorrt_library.log, BufferingHandler(capacity=1 << 30)
    previous = logger.level, logger.propagate
    logger.setLevel(logging.DEBUG)
    logger.propagate = False
    logger.addHandler(handler)
    try:
        build_engine(tensorrt_rtx, graph, entry, [profile], TARGET)
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous[0])
        logger.propagate = previous[1]
    text = "\n".join(log_record.getMessage() for log_record in handler.buffer)
    layers = re.findall(r"^Name: (.*?), LayerType: (\w+)", text, re.MULTILINE)
    return EnginePlan([name for name, layer_type in layers if layer_type not in NOT_KERNELS])


def build_plans(checkpoint, stage_name, directory):
    """Yields each precision with the plan of its profile for batches."""
    model, stage = checkpoint.create_model(CPU), checkpoint.stages[stage_name]
    example, *other_calls = record_stage_calls(
        model, [generate_batch(model, 2, 0), generate_batch(model, 8, 1)]
    )[stage_name]
    exportable = ExportableStage(stage_name, stage, example)
    exportable.calibration_inputs = [call.inputs for call in other_calls]
    for precision in ("fp16", "int8") if stage.supports_fp16 else ("fp32",):
        precisions, unfused = {"gpu": {stage_name: precision}}, frozenset([stage_name])
        bundle_spec = BundleSpec(model.spec, {stage_name: exportable}, precisions, "", unfused)
        entry = write_stage(directory, bundle_spec, stage_name)
        profile = list_profiles(entry, model.spec.get_input_recipe(stage_name))[1]
        yield precision, read_plan(directory / entry.graphs["gpu"].files[0], entry, profile)


def train_default_model(directory, audio_encoder):
    table = write_parcels(directory / "parcels.csv", row_count=48, seed=0)
    rng = np.random.default_rng(0)
    header, *lines = table.read_text().splitlines()
    for index in range(len(lines)):
        soundfile.write(directory / f"{index}.wav", rng.uniform(-1, 1, 16_000), 16_000)
    table.write_text("\n".join([f"{header},clip", *(f"{x},{i}.wav" for i, x in enumerate(lines))]))
    options = {"label": "route", "text": "note", "image_size": 224, "audio_encoder": audio_encoder}
    return mmedge.train_model(table, directory / "model.ckpt", epochs=1, device="cpu", **options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, nargs="?")
    parser.add_argument("--audio-encoder", help="such as openai/whisper-tiny")
    parser.add_argument("--names", action="store_true", help="also list each plan's kernels")
    options, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as work_directory:
        path = options.checkpoint or train_default_model(
            Path(work_directory), options.audio_encoder
        )
        checkpoint = open_checkpoint(path)
        for name in (
            name for name, stage in checkpoint.stages.items() if not stage.get_cuda_kernel()
        ):
            for precision, plan in build_plans(checkpoint, name, Path(work_directory)):
                rows.append([name, precision, len(plan.kernel_names), plan.fused_attention_count])
                if options.names:
                    print(name, precision, *plan.kernel_names, sep="\n  ")
    print(format_table(["stage", "precision", "kernels", "fused attentions"], rows))


if __name__ == "__main__":
    main()
