import base64
import gzip
import io
import json
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pytest
import tritonclient.http as triton
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import mmedge
from mmedge.runtime.serving.served_model import assign_model_names
from tests.support.servers import start_server

PREDICT, INFER = "/v2/models/parcels/predict", "/v2/models/parcels/infer"
INPUTS = ("photo", "note", "weight_kg", "depot", "posted")
ESCAPED_NAME = 'a "b\\ é'

# Patches the pipeline to log each batch's size, and to block until a file exists.
BLOCKING_PIPELINE = """
import pathlib, sys, time
from mmedge.runtime.pipeline import Pipeline
run = Pipeline.run
def run_when_released(self, batch, *arguments):
    notes = batch.columns["note"]
    print("Batch of", len(notes), file=sys.stderr, flush=True)
    while not pathlib.Path({release_file!r}).exists():
        time.sleep(0.01)
    assert "boom" not in notes
    return run(self, batch, *arguments)
Pipeline.run = run_when_released
"""


@pytest.fixture(scope="module")
def server(bundle, tmp_path_factory):
    second_bundle = tmp_path_factory.mktemp("other") / f"{ESCAPED_NAME}.bundle"
    second_bundle.symlink_to(bundle)
    with start_server(bundle, second_bundle, "--max-request-mb", 2, "--batch-size", 16) as instance:
        yield instance


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as triton_client:
        yield triton_client


def encode_row(row):
    photo = base64.b64encode(Path(row["photo"]).read_bytes()).decode()
    return {name: row[name] for name in INPUTS} | {"photo": photo}


def build_inputs(rows, is_binary, shape=(-1,)):
    columns = {name: np.array([encode_row(row)[name] for row in rows], object) for name in INPUTS}
    columns["weight_kg"] = columns["weight_kg"].astype(np.float64)
    if is_binary:
        columns["photo"] = np.array([*map(base64.b64decode, columns["photo"])], object)
    return [build_input(name, array.reshape(shape), is_binary) for name, array in columns.items()]


def build_input(name, array, is_binary=True):
    infer_input = triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
    return infer_input.set_data_from_numpy(array, is_binary)


def test_triton_reads_health_and_metadata(client, server, model):
    assert server.send_request("/v2/") == server.send_request("/v2")
    assert server.send_request("/v2/models/parcels/ready")[1] == {"name": "parcels", "ready": True}
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("parcels", "1") and client.is_model_ready(ESCAPED_NAME)
    assert not client.is_model_ready("gone") and not client.is_model_ready("parcels", "2")
    assert client.get_server_metadata()["extensions"] == ["binary_tensor_data"]
    metadata = client.get_model_metadata("parcels")
    assert [tensor["name"] for tensor in metadata["inputs"]] == list(INPUTS)
    assert [tensor["name"] for tensor in metadata["outputs"]] == model.predict([]).column_names


@pytest.mark.parametrize(
    ("is_binary", "shape", "compression"),
    [
        (False, (-1,), None),
        (True, (-1,), None),
        (True, (-1, 1), "gzip"),
        (False, (-1, 1), "deflate"),
    ],
)
def test_triton_client_outputs_match_predict(is_binary, shape, compression, client, model, rows):
    expected = model.predict(rows[:40])
    requested_outputs = [
        triton.InferRequestedOutput(name, is_binary) for name in expected.column_names
    ]
    actual = client.infer(
        "parcels",
        build_inputs(rows[:40], is_binary, shape),
        outputs=None if is_binary else requested_outputs,
        request_id="7",
        request_compression_algorithm=compression,
    )
    assert actual.get_response()["id"] == "7"
    assert ("data" in actual.get_output("confidence")) != is_binary
    assert actual.as_numpy("prediction").astype(str).tolist() == expected["prediction"].to_pylist()
    assert not any(actual.as_numpy("error"))
    for name in expected.column_names[1:-2]:
        np.testing.assert_allclose(actual.as_numpy(name), expected[name], atol=1e-5)


def test_pixel_tensors_and_json_rows_return_embeddings(client, server, model, rows):
    pixels = np.stack([np.asarray(Image.open(row["photo"])) for row in rows[:3]])
    requested_outputs = [triton.InferRequestedOutput("embedding_image")]
    actual = client.infer("parcels", [build_input("photo", pixels)], outputs=requested_outputs)
    expected = model.embed([{"photo": image} for image in pixels], of="image")[0].to_pylist()
    np.testing.assert_allclose(actual.as_numpy("embedding_image"), expected, atol=1e-5)
    _, response = server.send_request("/v2/models/parcels/embed?of=text", {"note": "hurry"})
    expected = model.embed([{"note": "hurry"}], of="text")[0][0].as_py()
    np.testing.assert_allclose(response["rows"][0]["embedding_text"], expected, atol=1e-5)


def test_an_invalid_row_fails_the_request_unless_error_is_requested(client, rows):
    inputs = build_inputs(rows[:2], True)
    inputs[0] = build_input(
        "photo", np.array([Path(rows[0]["photo"]).read_bytes(), b"junk"], object)
    )
    with pytest.raises(InferenceServerException, match=r"\[400\] Row 2: column 'photo'"):
        client.infer("parcels", inputs)
    requested_outputs = [*map(triton.InferRequestedOutput, ("confidence", "error"))]
    actual = client.infer("parcels", inputs, outputs=requested_outputs)
    assert np.isnan(actual.as_numpy("confidence")).tolist() == [False, True]
    assert [b"not an image" in error for error in actual.as_numpy("error")] == [False, True]
    inputs = build_inputs(rows[:2], True)
    inputs[3] = build_input("depot", np.array([b"\xff", b"north"], object))
    requested_outputs = [triton.InferRequestedOutput(n, False) for n in ("confidence", "error")]
    confidences, errors = client.infer("parcels", inputs, outputs=requested_outputs).get_response()[
        "outputs"
    ]
    assert np.isnan(confidences["data"]).tolist() == [True, False]
    assert errors["data"] == ["column 'depot': its bytes are not UTF-8", ""]


def test_every_route_gives_each_row_its_warning(client, server, model, rows):
    """The server's batch size is 16, so the rows are reordered and sliced."""
    rows = [row | ({} if i % 7 else {"depot": "unseen"}) for i, row in enumerate(rows[:40])]
    expected = model.predict(rows)["warning"].to_pylist()
    assert "'depot'" in expected[7] and expected.count(None) > 20
    for route in (PREDICT, "/v2/models/parcels/embed"):
        for row_count in (40, 1):
            status, response = server.send_request(route, [*map(encode_row, rows[:row_count])])
            assert status == 200 and list(response["rows"][0])[-2:] == ["warning", "error"]
            assert [row["warning"] for row in response["rows"]] == expected[:row_count]
    for names, is_binary in ((["warning"], True), (["embedding_tabular", "warning"], False)):
        outputs = [triton.InferRequestedOutput(name, is_binary) for name in names]
        actual = client.infer("parcels", build_inputs(rows, True), outputs=outputs)
        assert actual.as_numpy("warning").astype(str).tolist() == [cell or "" for cell in expected]


def test_only_an_alphabetic_extension_is_removed_from_a_name():
    names = "shop-v2.5", "shop-v2.6.bundle", "shop.v3", "shop.ckpt"
    actual = assign_model_names([*map(Path, names)])
    assert list(actual) == ["shop-v2.5", "shop-v2.6", "shop.v3", "shop"]


def test_concurrent_clients_each_get_their_own_prediction_or_error(server, model, rows):
    bodies = [
        encode_row(row) | ({} if i % 9 else {"weight_kg": f"x{i}"}) for i, row in enumerate(rows)
    ]
    with ThreadPoolExecutor(32) as pool:
        responses = list(pool.map(lambda body: server.send_request(PREDICT, body), bodies[:200]))
    for i, ((status, response), row) in enumerate(
        zip(responses, model.predict(rows[:200]).to_pylist(), strict=True)
    ):
        if i % 9:
            assert (status, response) == (200, {"rows": [pytest.approx(row, abs=1e-3)]})
        else:
            assert status == 400 and f"'x{i}' is not a number" in response["error"]


def test_no_path_or_url_is_read(server, rows):
    path = rows[0]["photo"]
    eps = io.BytesIO()
    Image.open(path).save(eps, "EPS")
    for cell in (path, f"file://{path}", {"path": path}, f"http://127.0.0.1:{server.port}/v2", 7):
        status, response = server.send_request(PREDICT, encode_row(rows[0]) | {"photo": cell})
        assert status == 400 and "no path or URL is read" in response["error"]
    for content, message in ((path.encode(), "not an image"), (eps.getvalue(), "EPS is read only")):
        _, response = server.send_request(
            PREDICT, encode_row(rows[0]) | {"photo": base64.b64encode(content).decode()}
        )
        assert message in response["error"]


PIXELS = {"name": "photo", "datatype": "UINT8", "shape": [1, 1, 1, 3]}


def build_request(**overrides):
    inputs = [{"name": n, "datatype": "BYTES", "shape": [1], "data": [""]} for n in INPUTS]
    inputs[1] |= overrides
    return {"inputs": inputs}


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        (PREDICT, b"{", 400, "not JSON"),
        (PREDICT, b"[" * 100_000, 400, "recursion limit"),
        (PREDICT, b'{"note": "\xff"}', 400, "not JSON"),
        (PREDICT, [1], 400, "a list of rows"),
        (PREDICT, {"rows": []}, 400, "no rows"),
        (PREDICT, {"note": "a"}, 400, "no column 'photo'"),
        (PREDICT, dict.fromkeys(INPUTS) | {"note": ["a"]}, 400, "expected one value"),
        (PREDICT, [{"a": 0}] * 5000, 413, "4,096 rows"),
        (PREDICT, [{str(i): 0} for i in range(4000)], 413, "cells"),
        (PREDICT, b" " * (3 << 20), 413, "--max-request-mb"),
        (PREDICT, {}, 400, "no columns"),
        (PREDICT, dict.fromkeys(INPUTS) | {"posted": f"2020-01-01 10:{'9' * 30}"}, 400, "a date"),
        (INFER, {"inputs": [PIXELS | {"data": [0.9] * 3}]}, 400, "not UINT8"),
        (INFER, {"inputs": [PIXELS | {"data": [0, 300, 0]}]}, 400, "range of UINT8"),
        (INFER, build_request(datatype="UINT8", data=[300]), 400, "range of UINT8"),
        (INFER, build_request(datatype="UINT64", data=[-1]), 400, "range of UINT64"),
        (INFER, build_request(datatype="FP16", data=[70000]), 400, "range of FP16"),
        (INFER, build_request(datatype="INT32", data=["8.8"]), 400, "'8.8' is not INT32"),
        (INFER, build_request(datatype="INT32", data=[8.8]), 400, "8.8 is not INT32"),
        (INFER, build_request(datatype="FP32", data=[True]), 400, "True is not FP32"),
        (INFER, build_request(datatype="BOOL", data=[1]), 400, "1 is not BOOL"),
        (INFER, b"", 400, "not JSON"),
        (INFER, {}, 400, "inputs: Field required"),
        (INFER, build_request(shape=[2], data=["a", "b"]), 400, "the first input has 1"),
        (INFER, build_request(shape=[-1]), 400, "inputs.1.shape.0"),
        (INFER, build_request(shape=[1, 10**12]), 400, "expected [rows]"),
        (INFER, build_request(data=[]), 400, "0 values"),
        (INFER, build_request(datatype="FP128"), 400, "datatype"),
        (INFER, build_request(name="photo"), 400, "twice"),
        (
            INFER,
            build_request(data=None, parameters={"binary_data_size": 9}),
            400,
            "0 bytes are left",
        ),
        (INFER, build_request() | {"outputs": [{"name": "p_x"}]}, 400, "Unknown outputs ['p_x']"),
        ("/v2/models/gone/infer", {}, 404, "no model 'gone'"),
        (INFER, None, 405, "Method Not Allowed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_request_reports_its_cause(path, body, status, message, server):
    actual, response = server.send_request(path, body)
    assert actual == status and message in response["error"], response


def test_corrupt_binary_and_compressed_bodies_are_rejected(server):
    json_header = json.dumps(build_request(data=None, parameters={"binary_data_size": 5})).encode()
    for binary_data, length, message in [
        (b"\x09\0\0\0a", len(json_header), "length prefix"),
        (b"\x01\0\0\0\xff", len(json_header), "Row 1: column 'note': its bytes are not UTF-8"),
        (b"\x01\0\0\0ab", len(json_header), "no binary_data_size covers"),
        (b"", "x", "Expected a number"),
        (b"", 10**6, "the body has"),
    ]:
        status, response = server.send_request(
            INFER, json_header + binary_data, Inference_Header_Content_Length=length
        )
        assert status == 400 and message in response["error"]
    assert (
        server.send_request(PREDICT, gzip.compress(bytes(50 << 20)), Content_Encoding="gzip")[0]
        == 413
    )
    assert server.send_request(PREDICT, b"not gzip", Content_Encoding="gzip")[0] == 400


def test_a_decompression_bomb_is_rejected(server):
    Image.new("1", (9000, 9000)).save(png := io.BytesIO(), "PNG")
    row = dict.fromkeys(INPUTS) | {"photo": base64.b64encode(png.getvalue()).decode()}
    status, response = server.send_request(PREDICT, [row] * 14)
    assert status == 413 and "pixels" in response["error"]


def test_metrics_count_by_model_and_escape_its_name(server, rows):
    for body in (encode_row(rows[0]), [encode_row(rows[0])] * 2, {}):
        server.send_request(f"/v2/models/{quote(ESCAPED_NAME)}/predict", body)
    actual = {
        (sample.name, sample.labels.get("status")): sample.value
        for family in text_string_to_metric_families(server.send_request("/metrics")[1])
        for sample in family.samples
        if sample.labels.get("model") == ESCAPED_NAME
    }
    assert actual["mmedge_requests_total", "200"] == 2
    assert actual["mmedge_requests_total", "400"] == 1
    assert (actual["mmedge_batch_rows_sum", None], actual["mmedge_queue_rows", None]) == (3, 0)


def test_a_web_page_cannot_use_a_server_that_has_no_token(server):
    assert server.send_request("/v2", Host="localhost:80", Origin="http://[::1]:3")[0] == 200
    assert server.send_request("/v2", Host="example.com")[0] == 403
    assert server.send_request(PREDICT, {}, Origin="https://example.com")[0] == 403


def test_a_token_is_required_and_checked_and_silent_connections_are_closed(cli, bundle, server):
    assert "needs a token" in cli("serve", bundle, "--host", "0.0.0.0", status=1).stderr
    assert (
        "two classes"
        in cli("serve", bundle, "--port", 0, "--decision-threshold", 0.2, status=2).stderr
    )
    assert "would both be" in cli("serve", bundle, bundle, status=1).stderr
    assert "Cannot listen" in cli("serve", bundle, "--port", server.port, status=1).stderr
    prelude = "from mmedge.runtime.serving import limits; limits.IDLE_TIMEOUT_SECONDS = 1"
    with start_server(bundle, "--token", "secret", prelude=prelude) as instance:
        silent = [socket.create_connection(("127.0.0.1", instance.port), 60) for _ in range(2)]
        silent[1].sendall(b"GET /v2 HTTP/1.1\r\n")
        for connection in silent:
            with connection:
                assert connection.recv(1) == b""
        assert instance.send_request("/v2/health/ready")[0] == 200
        for path in ("/v2", "/metrics", "/v2/models/parcels", "/v2/models/gone"):
            assert instance.send_request(path)[0] == 401
            assert instance.send_request(path, Authorization="Bearer secre")[0] == 401
        assert instance.send_request(PREDICT, {})[0] == 401
        assert (
            instance.send_request("/metrics", Authorization="Bearer secret", Host="example.com")[0]
            == 200
        )


def test_server_warms_up_batches_rejects_when_full_and_drains(bundle, tmp_path):
    release_file, row = tmp_path / "release", dict.fromkeys(INPUTS)
    prelude = BLOCKING_PIPELINE.format(release_file=str(release_file))
    with (
        ThreadPoolExecutor(8) as pool,
        start_server(bundle, "--max-queue", 4, prelude=prelude, ready_text="Batch of") as instance,
    ):
        assert instance.send_request("/v2/health/live")[0] == 200
        assert instance.send_request("/v2/health/ready")[0] == 400
        assert instance.send_request(PREDICT, row)[0] == 503
        release_file.touch()
        instance.wait_for_log("Ready")
        release_file.unlink()
        responses = [pool.submit(instance.send_request, PREDICT, row)]
        instance.wait_for_log("Batch of 1")
        notes = "a", "boom", "b", "c"
        responses += [
            pool.submit(instance.send_request, PREDICT, row | {"note": note}) for note in notes
        ]
        while 'queue_rows{model="parcels"} 4' not in instance.send_request("/metrics")[1]:
            time.sleep(0.01)
        assert instance.send_request(PREDICT, row)[0] == 429
        instance.process.send_signal(signal.SIGTERM)
        instance.wait_for_log("Finishing")
        release_file.touch()
        instance.wait_for_log("Batch of 4")
        assert [response.result()[0] for response in responses] == [200, 200, 500, 200, 200]
        assert instance.process.wait(30) == 0


CONCURRENT_BACKEND = """
import sys, threading
from mmedge.runtime.backends.host import HostBackend
from mmedge.runtime.pipeline import Pipeline

original_run, barrier = Pipeline.run, threading.Barrier(2)

def run(pipeline, *arguments):
    if threading.current_thread().name.startswith("mmedge-model"):
        print("Running", file=sys.stderr, flush=True)
        barrier.wait(30)
    return original_run(pipeline, *arguments)

Pipeline.run = run
HostBackend.max_concurrency = property(lambda backend: 2, lambda backend, calls: None)
"""


def test_a_concurrent_backend_runs_two_batches_at_once(bundle, model):
    rows = [dict.fromkeys(INPUTS) | {"note": note} for note in ("urgent", "no rush")]
    with (
        ThreadPoolExecutor(1) as pool,
        start_server(bundle, prelude=CONCURRENT_BACKEND) as instance,
    ):
        first = pool.submit(instance.send_request, PREDICT, rows[0])
        instance.wait_for_log("Running")
        responses = [instance.send_request(PREDICT, rows[1]), first.result()][::-1]
    assert [status for status, _ in responses] == [200, 200]
    actual = [response["rows"][0]["confidence"] for _, response in responses]
    assert actual == pytest.approx(model.predict(rows)["confidence"].to_pylist(), abs=1e-5)


def test_a_model_without_a_label_serves_embeddings_of_signals(tmp_path):
    rng = np.random.default_rng(0)
    rows = [{name: rng.random(4).tolist() for name in "abc"} for _ in range(60)]
    checkpoint = mmedge.train_model(rows, tmp_path / "v.ckpt", model="confu", epochs=1)
    bundle = mmedge.export_bundle(checkpoint, tmp_path / "v.bundle", data=rows, target="cpu")
    expected = mmedge.load(bundle).embed(rows[:2])["embedding_a+b"].to_pylist()
    with (
        start_server(bundle) as instance,
        triton.InferenceServerClient(f"127.0.0.1:{instance.port}") as client,
    ):
        inputs = [build_input(n, np.array([row[n] for row in rows[:2]]), n == "a") for n in "ab"]
        actual = client.infer("v", inputs)
        np.testing.assert_allclose(actual.as_numpy("embedding_a+b"), expected, atol=1e-5)
        assert np.isnan(actual.as_numpy("embedding_c")).all()
        actual = instance.send_request("/v2/models/v/embed?of=a+b", rows[:2])[1]["rows"]
        np.testing.assert_allclose([row["embedding_a+b"] for row in actual], expected, atol=1e-5)
        for cell in (["x" * 100_000] + [0] * 100_000, [10**400] * 4):
            assert (
                "is not a rectangular array"
                in instance.send_request("/v2/models/v/embed", {"a": cell})[1]["error"]
            )
        assert "Use /embed" in instance.send_request("/v2/models/v/predict", rows[:2])[1]["error"]
