"""The Open Inference Protocol, as plain requests and through NVIDIA's own client."""

import json
import shutil

import numpy as np
import pytest

import rlexport
from tests.cases import CARTPOLE, Case, assert_same
from tests.contract.kinds import (
    DQN,
    LSTM,
    MULTI_AGENT,
    NESTED_ACTIONS,
    NESTED_OBSERVATIONS,
    PIXELS,
    SAC,
    observations,
    play,
    steps,
)
from tests.servers import serving

OLD_LSTM, NEW_LSTM = "1.7.0-ppo-tf-lstm-prev", "2.1.0-ppo-tf2-lstm"
MODELS = {
    "cartpole": CARTPOLE,
    "dqn": DQN,
    "gripper": NESTED_ACTIONS,
    "lstm": LSTM,
    "pixels": PIXELS,
    "rover": NESTED_OBSERVATIONS,
    "sac": SAC,
    "team": MULTI_AGENT,
    "versioned/1": OLD_LSTM,
    "versioned/2": NEW_LSTM,
}
KEY = {"Authorization": "Bearer sesame"}


@pytest.fixture(scope="module")
def server(converted, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for place, name in MODELS.items():
        shutil.copytree(converted(name), folder / place)
    with serving(folder, "--api-key", "sesame", "--max-batch", 16) as running:
        running.http.headers.update(KEY)
        yield running


def tensor(name, values, datatype="FP64", **more):
    array = np.asarray(values)
    return {"name": name, "datatype": datatype, "shape": array.shape, "data": array.ravel().tolist(), **more}


def post(server, model, tensors, **more):
    inputs = [tensor(name, values) for name, values in tensors.items()]
    return server.http.post(f"/v2/models/{model}/infer", json={"inputs": inputs, **more})


def infer(server, model, tensors, **more):
    response = post(server, model, tensors, **more)
    assert response.status_code == 200, response.text
    return {item["name"]: np.reshape(item["data"], item["shape"]) for item in response.json()["outputs"]}


def carried(outputs):
    return {name.removeprefix("next_"): array for name, array in outputs.items() if name.startswith("next_")}


def assert_refused(response, status, code, words):
    assert (response.status_code, response.json()["code"]) == (status, code)
    assert words in response.json()["error"]


def test_metadata_lists_what_a_request_takes_and_gives(server):
    assert server.http.get("/v2").json()["extensions"] == ["binary_tensor_data"]
    for model in ("cartpole", "gripper", "lstm", "pixels", "rover", "team:driver", "versioned/versions/1"):
        metadata = server.http.get(f"/v2/models/{model}").json()
        inputs = {item["name"]: np.zeros([2, *item["shape"][1:]]) for item in metadata["inputs"]}
        reply = post(server, model, inputs, parameters={"explore": True}, id="42").json()
        found = {item["name"]: (item["datatype"], item["shape"]) for item in reply["outputs"]}
        assert found == {
            item["name"]: (item["datatype"], [2, *item["shape"][1:]]) for item in metadata["outputs"]
        }
        assert (reply["id"], reply["model_name"]) == ("42", metadata["name"])
    assert (metadata["versions"], reply["model_version"]) == (["2", "1"], "1")


def test_nested_observations_and_actions_have_a_tensor_for_each_leaf(server):
    step = steps(NESTED_OBSERVATIONS)[0]
    leaves = {**step["obs"], **{f"nested.{at}": part for at, part in enumerate(step["obs"]["nested"])}}
    inputs = {f"observation.{key}": [part] for key, part in leaves.items() if key != "nested"}
    assert_same(infer(server, "rover", inputs)["dist_inputs"], [step["dist_inputs"]])
    response = post(server, "rover", {**inputs, "observation.gear": [[1.5]]})
    assert_refused(response, 422, "bad-observation", "observation['gear'] holds the fraction")
    step = steps(NESTED_ACTIONS)[0]
    outputs = infer(server, "gripper", {"observation": [step["obs"]]})
    assert_same(outputs["action.tool.1"], [step["action"]["tool"][1]])


def test_an_episode_carries_its_state_and_its_seed(server, converted):
    episode, state = rlexport.load(converted(LSTM)).episode(explore=True, seed=4), {"state": [[0] * 4]}
    for step in steps(LSTM):
        inputs = {"observation": [step["obs"]], "reward": [step["reward"] or 0], **state}
        outputs = infer(server, "lstm", inputs, parameters={"explore": True, "seed": 4})
        state, expected = carried(outputs), episode.decide(step["obs"], step["reward"])
        found = tuple(outputs[name][0] for name in ("action", "dist_inputs", "value", "logp"))
        assert_same(found, (expected.action, expected.dist_inputs, expected.value, expected.logp))


def test_an_episode_stays_on_its_version_beside_one_that_begins(server):
    (first, second, *_), fresh = steps(OLD_LSTM), steps(NEW_LSTM)[0]
    begun = infer(server, "versioned/versions/1", {"observation": [first["obs"]] * 3, "state": [[0] * 4] * 3})
    inputs = {"observation": [second["obs"], fresh["obs"], second["obs"]], "reward": [second["reward"]] * 3}
    inputs |= carried(begun)
    inputs["state"][1] = 0
    expected = [step["dist_inputs"] for step in (second, fresh, second)]
    assert_same(
        infer(server, "versioned", inputs, outputs=[{"name": "dist_inputs"}])["dist_inputs"], expected
    )
    # These two versions' cells differ in size, so their next states can't share a tensor.
    assert_refused(post(server, "versioned", inputs), 422, "bad-state", "apart")
    assert_refused(post(server, "versioned/versions/2", inputs), 422, "bad-state", "version")


def test_state_is_never_guessed(server):
    obs = {"observation": [observations(LSTM)[0]]}
    good = {**obs, **carried(infer(server, "lstm", {**obs, "state": [[0] * 4]})), "reward": [1]}
    cell, (high, low, policy, _) = "state.actor.lstm.c", good["state"][0]
    for inputs, *refusal in [
        (obs, 422, "bad-state", "'state' is missing"),
        ({key: good[key] for key in good if key != cell}, 422, "bad-state", cell),
        ({key: good[key] for key in good if key != "reward"}, 422, "bad-argument", "reward"),
        ({**good, cell: np.full_like(good[cell], 1e39)}, 422, "bad-state", cell),
        ({**good, "state": [[high, low, policy, 0]]}, 422, "bad-state", "Row 0"),
        ({**good, "state": [[high, low, policy + 1, 1]]}, 422, "bad-state", "another policy"),
        ({**good, "state": [[1, 2, policy, 1]]}, 409, "gone", "0000000100000002"),
    ]:
        assert_refused(post(server, "lstm", inputs), *refusal)


GOOD = tensor("observation", [[0, 0, 0, 0]])


@pytest.mark.parametrize(
    ("body", "status", "code", "words"),
    [
        ([], 422, "bad-argument", "no inference request"),
        ({"inputs": []}, 422, "bad-argument", "must be inputs"),
        ({"inputs": [GOOD], "id": "\ud800"}, 422, "bad-argument", "surrogate"),
        ({"inputs": [GOOD, GOOD]}, 422, "bad-argument", "twice"),
        ({"inputs": [{**GOOD, "name": "obs"}]}, 422, "bad-argument", "only 'observation'"),
        ({"inputs": [{**GOOD, "datatype": "BYTES"}]}, 422, "bad-argument", "FP32"),
        ({"inputs": [{**GOOD, "shape": [4]}]}, 422, "bad-observation", "[-1, 4]"),
        ({"inputs": [{**GOOD, "shape": [10**12, 4]}]}, 422, "bad-argument", "shape"),
        ({"inputs": [{**GOOD, "shape": [-1, 4]}]}, 422, "bad-argument", "shape"),
        ({"inputs": [{**GOOD, "data": None}]}, 422, "bad-argument", "needs `data`"),
        ({"inputs": [{**GOOD, "data": [[0, 0], [0]]}]}, 422, "bad-argument", "lengths"),
        ({"inputs": [{**GOOD, "data": [[0, 0], [0, 0]]}]}, 422, "bad-argument", "flat"),
        ({"inputs": [{**GOOD, "data": ["0"] * 4}]}, 422, "bad-observation", "text"),
        ({"inputs": [{**GOOD, "data": [0, 0, 0, np.nan]}]}, 422, "bad-observation", "NaN"),
        ({"inputs": [tensor("observation", np.zeros((17, 4)))]}, 413, "too-large", "16"),
        ({"inputs": [GOOD], "outputs": [{"name": "logp"}]}, 422, "bad-argument", "explore"),
        ({"inputs": [GOOD], "parameters": {"explore": "false"}}, 422, "bad-argument", "explore"),
        ({"inputs": [{**GOOD, "parameters": {"shared_memory_region": "a"}}]}, 422, "bad-argument", "shared"),
    ],
)
def test_a_bad_request_names_its_fault(server, body, status, code, words):
    assert_refused(
        server.http.post("/v2/models/cartpole/infer", content=json.dumps(body)), status, code, words
    )


def test_binary_data_must_fit_its_header(server):
    def send(size, blob, length=None):
        item = {
            "name": "observation",
            "datatype": "FP32",
            "shape": [1, 4],
            "parameters": {"binary_data_size": size},
        }
        header = json.dumps({"inputs": [item]}).encode()
        headers = {"Inference-Header-Content-Length": str(len(header) if length is None else length)}
        return server.http.post("/v2/models/cartpole/infer", content=header + blob, headers=headers)

    assert send(16, bytes(16)).status_code == 200
    assert_refused(send(12, bytes(12)), 422, "bad-argument", "12 bytes")
    assert_refused(send(16, bytes(12)), 422, "bad-argument", "after the JSON")
    assert_refused(send(16, bytes(20)), 400, "bad-request", "last 4 bytes")
    for length in (0, -1, 10**6, "ten"):
        assert_refused(send(16, bytes(16), length), 400, "bad-request", "Inference-Header-Content-Length")


def test_one_of_several_policies_is_named_after_a_colon(server):
    step = Case(MULTI_AGENT).episodes("signal")[0][0]
    inputs = {"observation": [step["obs"]]}
    assert_same(infer(server, "team:signal", inputs)["dist_inputs"], [step["dist_inputs"]])
    assert_refused(post(server, "team", inputs), 422, "bad-argument", "'team:signal'")
    assert_refused(post(server, "team:a/b", inputs), 404, "not-found", "'a/b'")


@pytest.mark.slow
class TestTritonClient:
    @pytest.fixture
    def triton(self):
        import tritonclient.http

        return tritonclient.http

    @pytest.fixture
    def client(self, triton, server):
        with triton.InferenceServerClient(server.url.removeprefix("http://")) as client:
            yield client

    @pytest.fixture
    def ask(self, triton, client):
        def ask(model, tensors, binary=True, **options):
            inputs = [
                triton.InferInput(
                    name, array.shape, triton.np_to_triton_dtype(array.dtype)
                ).set_data_from_numpy(array, binary)
                for name, array in tensors.items()
            ]
            return client.infer(model, inputs, headers=dict(KEY), **options)

        return ask

    def test_health_and_metadata(self, client):
        assert client.is_server_live()
        assert client.is_server_ready()
        assert client.get_server_metadata(KEY)["version"] == rlexport.__version__
        asked = [("team", ""), ("versioned", "1"), ("versioned", "3"), ("nothing", ""), ("team:nobody", "")]
        assert [client.is_model_ready(*names, KEY) for names in asked] == [True, True, False, False, False]
        inputs = client.get_model_metadata("pixels", headers=KEY)["inputs"]
        assert inputs == [{"name": "observation", "datatype": "UINT8", "shape": [-1, 42, 42, 4]}]

    @pytest.mark.parametrize("model", ["cartpole", "dqn", "pixels", "sac"])
    @pytest.mark.parametrize(("binary", "compression"), [(True, None), (False, None), (True, "gzip")])
    def test_answers_are_rllibs(self, ask, model, binary, compression):
        batch = {"observation": np.array(observations(MODELS[model])[:4])}
        result = ask(model, batch, binary, request_compression_algorithm=compression)
        for name in ("action", "dist_inputs"):
            assert_same(result.as_numpy(name), [step[name] for step in steps(MODELS[model])[:4]])

    def test_outputs_are_chosen_one_by_one(self, triton, ask, converted):
        batch, options = np.array(observations(SAC)[:3]), {"explore": True, "seed": 9}
        outputs = [triton.InferRequestedOutput("logp", False), triton.InferRequestedOutput("action")]
        result = ask("sac", {"observation": batch}, outputs=outputs, parameters=options)
        assert [(item["name"], "data" in item) for item in result.get_response()["outputs"]] == [
            ("logp", True),
            ("action", False),
        ]
        assert_same(result.as_numpy("action"), rlexport.load(converted(SAC)).act_batch(batch, **options))

    def test_an_episode(self, ask, converted):
        state, found = {"state": np.zeros((1, 4), np.int64)}, []
        for step in steps(LSTM):
            reward = np.array([step["reward"] or 0], np.float32)
            result = ask("lstm", {"observation": step["obs"][None], "reward": reward, **state})
            state = carried(
                {item["name"]: result.as_numpy(item["name"]) for item in result.get_response()["outputs"]}
            )
            found.append(result.as_numpy("dist_inputs")[0])
        assert_same(tuple(found), play(rlexport.load(converted(LSTM)).episode(), steps(LSTM)))

    def test_errors_reach_the_caller(self, triton, client, ask):
        with pytest.raises(triton.InferenceServerException, match=r"not \[-1, 4\]"):
            ask("cartpole", {"observation": np.zeros((1, 3), np.float32)})
        with pytest.raises(triton.InferenceServerException, match="API key"):
            client.get_model_metadata("cartpole")
