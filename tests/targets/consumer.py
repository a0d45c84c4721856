"""What a user of an export writes. It runs in a process where rlexport can't be imported.

Usage: consumer.py onnx|savedmodel PATH... < episodes.json, which has a list of steps for each path.
It checks each export's test vectors, and prints its outputs on each step.
"""

import json
import sys
from pathlib import Path

import numpy as np

sys.modules["rlexport"] = None


def open_onnx(path):
    import onnxruntime

    manifest = json.loads(path.with_suffix(".json").read_text())
    session = onnxruntime.InferenceSession(path.read_bytes())  # From bytes, it can reach no other file.
    names = [item["name"] for item in manifest["outputs"]]
    return manifest, [(manifest, lambda feeds: dict(zip(names, session.run(names, feeds), strict=True)))]


def open_savedmodel(path):
    import tensorflow as tf

    manifest = json.loads((path / "assets.extra" / "rlexport.json").read_text())
    # As TensorFlow Serving does: a session, fed through the signatures' tensor names.
    session = tf.compat.v1.Session(graph=tf.Graph())
    with session.graph.as_default():
        signatures = tf.compat.v1.saved_model.load(session, ["serve"], str(path)).signature_def

    def caller(signature):
        fetches = {name: tensor.name for name, tensor in signature.outputs.items()}
        assert all(tensor.tensor_shape.dim[0].size == -1 for tensor in signature.inputs.values())
        return lambda feeds: session.run(
            fetches, {signature.inputs[name].name: feeds[name] for name in feeds}
        )

    names = sorted(manifest["signatures"], key=lambda name: name != "serving_default")
    return manifest, [(manifest["signatures"][name], caller(signatures[name])) for name in names]


def run(graph, call, values):
    feeds = {
        item["name"]: np.array(values[item["name"]], item["dtype"]).reshape(1, *item["shape"])
        for item in graph["inputs"]
    }
    return {name: array[0] for name, array in call(feeds).items()}


def play(manifest, graphs, steps):
    for graph, call in graphs:
        assert graph["tests"]
        for test in graph["tests"]:
            outputs = run(graph, call, test["inputs"])
            for name, expected in test["outputs"].items():
                np.testing.assert_allclose(outputs[name].ravel(), np.array(expected, float), 1e-4, 1e-4)
    state = {item["input"]: item["initial"] for item in manifest["state"]}
    for step in steps:
        outputs = run(*graphs[0], {**step, **state})
        state = {item["input"]: outputs[item["output"]] for item in manifest["state"]}
        yield {name: array.tolist() for name, array in outputs.items() if not name.startswith("next_")}


if __name__ == "__main__":
    opener = {"onnx": open_onnx, "savedmodel": open_savedmodel}[sys.argv[1]]
    episodes = zip(sys.argv[2:], json.load(sys.stdin), strict=True)
    json.dump([list(play(*opener(Path(path)), steps)) for path, steps in episodes], sys.stdout)
