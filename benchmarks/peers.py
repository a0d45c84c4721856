"""The servers that /act is compared with, as people usually write them: python -m benchmarks.peers KIND PORT DIR"""

import os
import signal
import sys
from pathlib import Path

import msgpack
import numpy as np
from fastapi import FastAPI, Request, Response
from pydantic import BaseModel

from benchmarks import models

READY = "The peer is ready."


class Step(BaseModel):
    observation: list[float]
    state: dict[str, list[float]] = {}


def unpack_frame(body):
    array = msgpack.unpackb(body)["observation"]
    return np.frombuffer(array[b"data"], array[b"type"]).reshape(array[b"shape"])


def fastapi_with_onnxruntime(port, folder):
    import onnxruntime
    import uvicorn
    from fastapi import Body

    sessions = {
        name: onnxruntime.InferenceSession(Path(folder, name, "default_policy", "act.onnx"))
        for name in os.listdir(folder)
    }
    app = FastAPI()

    def act(name, observation, state):
        feeds = {key: np.array([part], np.float32) for key, part in state.items()}
        outputs = ["action", *(f"next_{key}" for key in state)]
        action, *parts = sessions[name].run(outputs, {"observation": observation[None], **feeds})
        reply = {"action": int(action[0])}
        return (
            {**reply, "state": dict(zip(state, [part[0].tolist() for part in parts], strict=True))}
            if state
            else reply
        )

    @app.post("/cnn")
    def frames(body: bytes = Body()):
        return Response(msgpack.packb(act("cnn", unpack_frame(body), {})))

    @app.post("/{name}")
    def vectors(name: str, step: Step):
        return act(name, np.array(step.observation, np.float32), step.state)

    @app.post("/async/{name}")
    async def vectors_on_the_loop(name: str, step: Step):
        return act(name, np.array(step.observation, np.float32), step.state)

    print(READY, flush=True)
    uvicorn.run(app, port=port, log_level="warning")


def ray_serve_with_rllib(port, folder):
    os.environ.update(
        RAY_USAGE_STATS_ENABLED="0", RAY_raylet_start_wait_time_s="180", PYTHONPATH=str(models.ROOT)
    )
    import ray
    from ray import serve

    @serve.deployment(logging_config={"enable_access_log": False})
    class Policies:
        def __init__(self, names):
            self.modules = {name: models.rllib_module(name) for name in names}

        async def __call__(self, request: Request):
            import torch

            name = request.url.path.strip("/")
            body = (
                {"observation": unpack_frame(await request.body())} if name == "cnn" else await request.json()
            )
            batch = {"obs": torch.tensor(body["observation"], dtype=torch.float32)[None]}
            if state := body.get("state"):
                state = {key: torch.tensor([[part]]) for key, part in state.items()}
                batch = {"obs": batch["obs"][:, None], "state_in": state}
            outputs = self.modules[name].forward_inference(batch)
            reply = {"action": int(outputs["action_dist_inputs"].argmax())}
            if state:
                reply["state"] = {key: part.ravel().tolist() for key, part in outputs["state_out"].items()}
            return Response(msgpack.packb(reply)) if name == "cnn" else reply

    ray.init(include_dashboard=False, _node_ip_address="127.0.0.1", object_store_memory=200 << 20)
    serve.start(http_options={"host": "127.0.0.1", "port": port}, logging_config={"enable_access_log": False})
    serve.run(Policies.bind(os.listdir(folder)))
    print(READY, flush=True)
    signal.pause()


if __name__ == "__main__":
    kind, port, folder = sys.argv[1:]
    {"fastapi": fastapi_with_onnxruntime, "ray": ray_serve_with_rllib}[kind](int(port), folder)
