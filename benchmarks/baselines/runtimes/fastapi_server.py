"""The baseline of benchmarks.cpu.serving: a bundle behind one FastAPI route."""

import os

from fastapi import FastAPI
from fastapi.responses import JSONResponse

import mmedge

app, model = FastAPI(), mmedge.load(os.environ["BUNDLE"], device="cpu")


@app.post("/threads")
def predict_in_thread(rows: list[dict]):
    return JSONResponse({"rows": model.predict(rows).to_pylist()})


@app.post("/async")
async def predict_on_event_loop(rows: list[dict]):
    return predict_in_thread(rows)
