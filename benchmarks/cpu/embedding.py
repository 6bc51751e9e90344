"""`embed` compared with the paper stack, and `search` with FAISS's flat index.

python -m benchmarks.cpu.embedding [embed] [search]
"""

import json
import sys
import tracemalloc
from functools import partial

import faiss
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import mmedge
from benchmarks.baselines.runtimes.paper_stack import PaperStack
from benchmarks.cpu.retrieval import CONFU_DIGITS
from benchmarks.support.public_data import DIGITS, WORK_DIRECTORY
from benchmarks.support.timing import measure_throughputs, time_call
from mmedge.runtime.bundle.loading import read_manifest
from mmedge.runtime.outputs import OutputBatch, to_embedding_matrix
from mmedge.runtime.request import InferenceResult
from mmedge.runtime.retrieval.array_gallery import open_npy_writer
from mmedge.runtime.retrieval.nearest_neighbors import find_nearest_neighbors
from mmedge.runtime.tables.table_writer import open_table_writer

GALLERY_SIZE, QUERY_COUNT, TOP = 1_000_000, 1000, 10


def read_digits(split):
    return [row for row in pq.read_table(DIGITS).to_pylist() if row["split"] == split]


def compute_embeddings(model, rows, **options):
    table = model.embed(rows, **options).drop_columns(["mmedge_model", "warning", "error"])
    return np.hstack(
        [to_embedding_matrix(column.combine_chunks(), 128) for column in table.columns]
    )


def benchmark_embed():
    budget = CONFU_DIGITS.get_bundle("budget", max_drop=1, time_limit=300)
    exact, fast = (mmedge.load(path, device="cpu") for path in (CONFU_DIGITS.get_bundle(), budget))
    paper, rows = PaperStack(CONFU_DIGITS.get_checkpoint()), read_digits("test")[::2]
    contenders = {
        "mmedge exact": partial(compute_embeddings, exact),
        "mmedge --max-drop 1": partial(compute_embeddings, fast),
    }
    embeddings = {name: contender(rows) for name, contender in contenders.items()}
    paper_embeddings = paper.embed(rows[:32], 8)
    paper_variants = (partial(paper.embed, batch_size=size) for size in (8, 32))
    contenders["paper stack"] = min(
        paper_variants, key=lambda contender: time_call(contender, rows[:64])
    )
    metrics, report = measure_throughputs(contenders, rows), read_manifest(budget).budget
    for name in embeddings:
        metrics[name]["ratio"] = metrics[name]["rows_per_s"] / metrics["paper stack"]["rows_per_s"]
    cosines = (embeddings["mmedge exact"][:32] * paper_embeddings).reshape(32, 6, -1).sum(-1)
    single_row_cosines = (
        (embeddings["mmedge exact"] * compute_embeddings(exact, rows, batch_size=1))
        .reshape(-1, 6, 128)
        .sum(-1)
    )
    return metrics | {
        "lowest_cosine": {
            "paper stack": float(cosines.min()),
            "batch 1": float(single_row_cosines.min()),
        },
        "budget": str(report),
    }


def write_gallery(model):
    """Random directions, in both formats."""
    rng, output = np.random.default_rng(0), model.create_embedding_output("image")
    gallery = rng.standard_normal((GALLERY_SIZE, 128), np.float32)
    gallery /= np.linalg.norm(gallery, axis=1, keepdims=True)
    embeddings = output.request.embeddings
    with (
        open_npy_writer(WORK_DIRECTORY / "gallery.npy", model.spec, embeddings) as write_array,
        open_table_writer(WORK_DIRECTORY / "gallery.parquet", output.schema) as write_table,
    ):
        for block in np.array_split(gallery, GALLERY_SIZE // 256):
            result = InferenceResult(block, {}, embeddings={"image": block})
            arrays = OutputBatch.from_result(output, result).columns
            batch = pa.RecordBatch.from_arrays(arrays, schema=output.schema)
            write_array(batch)
            write_table(batch)


def benchmark_search():
    """End to end from raw queries and a file, and the search alone on vectors in memory."""
    model = mmedge.load(CONFU_DIGITS.get_bundle(), device="cpu")
    write_gallery(model)
    rows, index = read_digits("train")[:QUERY_COUNT], faiss.IndexFlatIP(128)
    index.add(gallery := np.load(WORK_DIRECTORY / "gallery.npy"))
    queries = compute_embeddings(model, rows, of="audio")

    def search_with_mmedge(suffix, rows):
        results = model.search(
            WORK_DIRECTORY / f"gallery.{suffix}", rows, from_="audio", to="image", top=TOP
        )
        return results["match"].to_numpy().reshape(-1, TOP)

    def search_with_faiss(rows):
        new_index = faiss.IndexFlatIP(128)
        new_index.add(np.load(WORK_DIRECTORY / "gallery.npy"))
        return new_index.search(compute_embeddings(model, rows, of="audio"), TOP)[1]

    contenders = {
        f"mmedge, .{suffix}": partial(search_with_mmedge, suffix) for suffix in ("npy", "parquet")
    }
    contenders["FAISS from the file"] = search_with_faiss
    contenders["mmedge search alone"] = lambda _: find_nearest_neighbors(queries, [gallery], TOP)[1]
    contenders["FAISS search alone"] = lambda _: index.search(queries, TOP)[1]
    matches = {name: contender(rows) for name, contender in contenders.items()}
    metrics = {
        name: {
            "seconds": QUERY_COUNT / throughput["rows_per_s"],
            "range": [QUERY_COUNT / rate for rate in throughput["range"][::-1]],
            "same_matches": float((matches[name] == matches["FAISS search alone"]).mean()),
        }
        for name, throughput in measure_throughputs(contenders, rows).items()
    }
    tracemalloc.start()
    search_with_mmedge("npy", rows)
    return metrics | {"peak_allocated_mb": tracemalloc.get_traced_memory()[1] / 1e6}


if __name__ == "__main__":
    cases = {"embed": benchmark_embed, "search": benchmark_search}
    for name in sys.argv[1:] or cases:
        print(json.dumps({name: cases[name]()}, ensure_ascii=False), flush=True)
