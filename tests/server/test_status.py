import subprocess
import sys

import jsonschema
import pytest

from tests.cases import Case
from tests.server.zoo import POLE, ZOO, assert_error, metric, plain
from tests.servers import serving


def test_models_holds_each_spec(zoo, converted):
    models = zoo.http.get("/models").json()["models"]
    assert [model["name"] for model in models] == sorted(ZOO)
    for model in models:
        artifact, (version,) = converted(ZOO[model["name"]]), model["versions"]
        assert (model["version"], version["artifact"], version["spec"]) == (
            artifact.id,
            artifact.id,
            artifact.spec,
        )
        assert (version["engine"], version["device"]) == ("onnxruntime", "cpu")
        assert zoo.http.get(f"/models/{model['name']}").json() == {"name": model["name"], **version}
    assert_error(zoo.http.get("/models/nobody"), 404, "not-found")
    assert "Model assumed rests on an assumption" in zoo.log()


def test_metrics_count_what_happened(zoo):
    before = zoo.http.get("/metrics").text
    zoo.act(model="cartpole", observations=[POLE, [9, 0, 9, 0], [-9, 0, 0, 0], [4.8, 0, 0, 0]])
    zoo.http.post("/act", json={"model": "cartpole", "obs": []})
    zoo.http.get("/no/such/path")
    after = zoo.http.get("/metrics").text

    def rise(name, **labels):
        return metric(after, name, **labels) - metric(before, name, **labels)

    assert rise("requests_total", route="/act", model="cartpole", status="200") == 1
    assert rise("requests_total", route="/act", model="cartpole", status="422") == 1
    assert rise("requests_total", route="other", status="404") == 1
    assert rise("request_seconds_bucket", route="/act", le="+Inf") == 2
    assert [rise("batch_size_bucket", le=bound) for bound in ("2.0", "4.0")] == [0, 1]
    assert rise("observations_out_of_bounds_total", model="cartpole") == 2
    assert "such" not in after


def test_openapi_has_the_real_shapes_and_examples_that_work(zoo):
    act = zoo.http.get("/openapi.json").json()["paths"]["/act"]["post"]
    request, reply = (
        part["content"]["application/json"] for part in (act["requestBody"], act["responses"]["200"])
    )
    takes, gives = (jsonschema.Draft202012Validator(part["schema"]) for part in (request, reply))
    bodies = [example["value"] for example in request["examples"].values() if "summary" not in example]
    assert {body["model"] for body in bodies} == ZOO.keys() - {"atari"}
    for body in bodies:
        takes.validate(body)
        gives.validate(zoo.act(**body, include=["dist_inputs", "value", "logp"]))
    assert takes.is_valid(
        {"model": "dict", "observations": plain([Case(ZOO["dict"]).episodes()[0][0]["obs"]])}
    )
    assert not takes.is_valid({"model": "cartpole", "observation": POLE[:3]})
    assert "openapi.json" in zoo.http.get("/docs").text


@pytest.mark.slow
@pytest.mark.parametrize("model", ["lstm", "dict"])
def test_schemathesis_finds_no_server_error(converted, tmp_path, model):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    with serving(converted(ZOO[model]).path) as server:
        command = [
            sys.executable,
            "-m",
            "schemathesis.cli",
            "run",
            f"{server.url}/openapi.json",
            "--seed",
            "1",
        ]
        result = subprocess.run(
            [*command, "--checks", checks, "--max-examples", "30"],
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        assert metric(server.http.get("/metrics").text, "requests_total", route="/act", status="200") > 10
        assert "Traceback" not in server.log()
