import json
from types import SimpleNamespace

from mmedge.runtime.outputs import PredictionOutput
from mmedge.runtime.serving.inference_protocol import InferenceRequest, encode_response
from mmedge.runtime.tasks.multilabel import MultilabelTask


def test_a_multilabel_prediction_is_joined_as_in_training():
    task = MultilabelTask(
        column="tags", classes=["a", "b"], dtype="string", separator=";", thresholds=[0.5] * 2
    )
    request = InferenceRequest(None, [], PredictionOutput(task, []), {"prediction": False}, True)
    columns = [[["a", "b"], [], None, ["b"]]]
    message, _ = encode_response(SimpleNamespace(name="model"), request, columns)
    assert json.loads(message)["outputs"] == [
        {"name": "prediction", "datatype": "BYTES", "shape": [4], "data": ["a;b", "", "", "b"]}
    ]
