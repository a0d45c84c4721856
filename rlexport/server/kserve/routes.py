"""The routes under /v2."""

from functools import partial

import numpy as np
from fastapi import APIRouter, Request, Response

import rlexport
from rlexport.errors import Error, brief, listing
from rlexport.formats.bounded import PIECE_BYTES
from rlexport.formats.spaces import Array
from rlexport.formats.spec import Tensor
from rlexport.formats.state import State
from rlexport.runtime.runner import Runner, StepBatch
from rlexport.server.background import computing, decoding
from rlexport.server.http.messages import json_response, read_body
from rlexport.server.inference.batch import Part, check_batch_size, check_state_size, step_by_version
from rlexport.server.inference.request import LIGHT_ROWS
from rlexport.server.kserve.tensors import (
    DATATYPES,
    HEADER_LENGTH,
    STATE,
    Parameters,
    decode_request,
    encode_reply,
    inputs_of,
    is_light_request,
    name_outputs,
    outputs_of,
    read_step,
    row_artifacts,
)
from rlexport.server.model import ServedPolicy, ServedVersion
from rlexport.server.recorder import Row
from rlexport.server.service import NAMES_KEY, REQUEST_ID_KEY, Service

router = APIRouter(prefix="/v2", tags=["Open Inference Protocol"])

# A policy's id may hold slashes, so `name` takes them, and the longer routes come first.
_MODEL = "/models/{name:path}"
_VERSION = _MODEL + "/versions/{version}"
_EXAMPLE = {"inputs": [{"name": "observation", "datatype": "FP32", "shape": [1, 4], "data": [0, 0, 0, 0]}]}
_BODY = {
    "requestBody": {"content": {"application/json": {"schema": {"type": "object"}, "example": _EXAMPLE}}}
}


@router.get("", summary="The server's name, version and extensions")
async def server_metadata() -> Response:
    return json_response(
        {"name": "rlexport", "version": rlexport.__version__, "extensions": ["binary_tensor_data"]}
    )


@router.get("/health/live", summary="Whether the process and its engines work")
async def server_live(request: Request) -> Response:
    request.app.state.service.health.require()
    return json_response({"live": True})


@router.get("/health/ready", summary="Whether to send requests here")
async def server_ready(request: Request) -> Response:
    request.app.state.service.health.require()
    if not request.app.state.service.ready:
        raise Error("busy", "The server has no model yet, or is shutting down.")
    return json_response({"ready": True})


@router.get(_MODEL + "/ready", summary="Whether a model is ready")
@router.get(_VERSION + "/ready", summary="Whether a version is ready")
async def model_ready(request: Request, name: str, version: str | None = None) -> Response:
    service: Service = request.app.state.service
    service.health.require()
    model, policy = _split(service, name)
    served = await service.repository.find_version(model, version)
    if policy is not None:
        served.policy(policy)
    return json_response({"name": name, "ready": True})


@router.get(_MODEL, summary="A model's input and output tensors")
@router.get(_VERSION, summary="A version's input and output tensors")
async def model_metadata(request: Request, name: str, version: str | None = None) -> Response:
    service: Service = request.app.state.service
    model, wanted = _split(service, name)
    policy = _choose(await service.repository.find_version(model, version), wanted)
    metadata = {
        "name": name,
        "versions": service.repository.models[policy.model].labels,
        "platform": "onnx_onnxv1",
        "inputs": [_described(tensor) for tensor in inputs_of(policy.runner)],
        "outputs": [_described(tensor) for tensor in outputs_of(policy.runner)],
    }
    return json_response(metadata)


@router.post(_MODEL + "/infer", summary="Run a batch", openapi_extra=_BODY)
@router.post(_VERSION + "/infer", summary="Run a batch on a version", openapi_extra=_BODY)
async def infer(request: Request, name: str, version: str | None = None) -> Response:
    service: Service = request.app.state.service
    body = await read_body(request.scope, request.receive, service.options.max_body)
    length = request.headers.get(HEADER_LENGTH)
    is_heavy = bool(body.encoding) or not is_light_request(body.data, length)
    asked, tensors = await decoding(is_heavy, lambda: decode_request(body.unpacked(), length))
    counts = {len(array) for array in tensors.values()}
    if len(counts) != 1:
        raise Error("bad-argument", "There must be inputs, all with the batch's size as their first axis.")
    check_batch_size(count := counts.pop(), service.options.max_batch)
    wanted = [item.name for item in asked.outputs or ()]
    parameters, masks = asked.parameters or Parameters(), tensors.pop("action_mask", None)
    model, policy_id = _split(service, name)
    if asked.id is not None:
        request.scope[REQUEST_ID_KEY] = asked.id

    def select(rows: list[int]) -> dict[str, Array]:
        return tensors if len(rows) == count else {key: array[rows] for key, array in tensors.items()}

    def choose(served: ServedVersion) -> ServedPolicy:
        policy = _choose(served, policy_id)
        request.scope[NAMES_KEY] = policy.names
        return policy

    def prepare(runner: Runner, rows: list[int]) -> StepBatch:
        runner.check_exploration(parameters.explore, parameters.seed)
        check_state_size(runner, len(rows), service.options.max_body)
        return runner.prepare(
            *read_step(runner, select(rows)),
            explore=parameters.explore,
            seed=parameters.seed,
            rows=rows,
            value=not wanted or "value" in wanted,
            masks=None if masks is None else masks[rows],
        )

    def reply(parts: list[Part], order: Array) -> Response:
        outputs = [_outputs(part, select(part.rows), wanted) for part in parts]
        return encode_reply(asked, name, parts[0].policy.version, _joined(outputs, order))

    is_heavy = is_heavy or count > LIGHT_ROWS
    # A reply names one version, so all the episodes that a request begins get the same one.
    drawn, find = (
        service.repository.draw(model, version, None),
        partial(service.repository.find, model, version),
    )
    artifacts = row_artifacts(tensors, count)
    parts, order = await step_by_version(artifacts, lambda _: drawn, find, choose, prepare, is_heavy)
    response = await computing(
        is_heavy or parts[0].result.dist_inputs.size > PIECE_BYTES, reply, parts, order
    )
    if service.recorder:
        for part in parts:
            rows = _recorded_rows(select(part.rows), len(part.rows), request.scope.get(REQUEST_ID_KEY))
            service.recorder.add(part.policy, part.batch, part.result, rows)
    return response


def _recorded_rows(tensors: dict[str, Array], count: int, request_id: str | None) -> list[Row]:
    """Return what a recording notes. The `state` tensor counts the steps, and has no room to name the episode."""
    steps = tensors[STATE.name][:, -1].tolist() if STATE.name in tensors else [None] * count
    has_rewards = "reward" in tensors and tensors["reward"].size == count
    rewards = tensors["reward"].ravel().tolist() if has_rewards else [None] * count
    return [
        Row(None if step is None else State(int(step), []), reward, None, request_id, None)
        for step, reward in zip(steps, rewards, strict=True)
    ]


def _split(service: Service, name: str) -> tuple[str, str | None]:
    """Split a name into its model and its policy.

    MODEL:POLICY names one of several policies in a way that every client can send.
    """
    model, colon, policy = name.partition(":")
    return (model, policy) if colon and name not in service.repository.models else (name, None)


def _choose(served: ServedVersion, policy: str | None) -> ServedPolicy:
    if policy is None and len(served.policies) > 1:
        model = served.names[0]
        names = listing(f"{model}:{item}" for item in served.policies)
        raise Error("bad-argument", f"The model {brief(model)} has several policies. Ask for one of {names}.")
    return served.policy(policy)


def _outputs(part: Part, tensors: dict[str, Array], wanted: list[str]) -> dict[str, Array]:
    runner = part.policy.runner
    named = name_outputs(runner, part.result, tensors)
    if unknown := [name for name in wanted if name not in named]:
        names = listing((tensor.name for tensor in outputs_of(runner)), 20)
        raise Error(
            "bad-argument",
            f"There is no output {listing(unknown)}. The model has {names}; a logp needs the parameter `explore`.",
        )
    return {name: named[name] for name in wanted or named}


def _joined(parts: list[dict[str, Array]], order: Array) -> dict[str, Array]:
    """Put the rows that different versions answered back in their order."""
    layouts = [{name: (array.shape[1:], array.dtype) for name, array in part.items()} for part in parts]
    if any(layout != layouts[0] for layout in layouts):
        raise Error(
            "bad-state", "The rows' episodes are on versions with different outputs. Send them apart."
        )
    return {name: np.concatenate([part[name] for part in parts])[order] for name in parts[0]}


def _described(tensor: Tensor) -> dict[str, object]:
    return {"name": tensor.name, "datatype": DATATYPES[tensor.dtype], "shape": [-1, *tensor.shape]}
