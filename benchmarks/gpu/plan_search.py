"""The search whose plan the GPU's benchmark replays for MAGNUM: roberta-base and ViT-B/16.

It runs on the CPU, and counts each candidate's arithmetic. INT8 is left out, as torch has none.
"""

from benchmarks.support.public_data import Experiment, read_emoji
from mmedge.runtime.bundle.loading import read_manifest

if __name__ == "__main__":
    frame = read_emoji().query("lang == 'es'")[["image", "name", "text", "label", "split"]]
    options = {"label": "label", "split": "split", "text": ["name", "text"]}
    options |= {"preset": "paper", "epochs": 2, "max_tokens": 128}
    run = Experiment("emoji-spanish-paper", frame, options)
    bundle = run.get_bundle("budget", max_drop=1, target="gpu", precision="fp32", time_limit=1800)
    print(read_manifest(bundle).budget)
