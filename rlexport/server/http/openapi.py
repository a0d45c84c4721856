"""The OpenAPI document, with the spaces of the policies that are loaded at this moment."""

import math
from typing import Any

import numpy as np
from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi

from rlexport.formats.codecs import decode_json, encode_json
from rlexport.formats.spaces import Box, Dict, Discrete, MultiBinary, Space, Tuple, leaves
from rlexport.formats.spaces.sampling import sample
from rlexport.server.model import ServedPolicy, ServedVersion
from rlexport.server.service import Service

Schema = dict[str, Any]

# An example with more numbers than this stalls the browser.
_EXAMPLE_NUMBERS = 1024
_NUMBER = {"anyOf": [{"type": "number"}, {"enum": ["inf", "-inf", "nan"]}]}
_OPTIONAL_NUMBER = {"anyOf": [*_NUMBER["anyOf"], {"type": "null"}]}
_STATE = {
    "type": ["string", "null"],
    "description": "null starts an episode. From then on, the state of the previous reply.",
}
_STATES = "null starts an episode. From then on, the states of the previous reply."
_TEXT = {"type": "string"}
_REWARD = {"type": ["number", "null"], "description": "What the previous action earned."}
_ID = {"type": ["string", "integer"]}
_ERROR = {
    "title": "Error",
    "type": "object",
    "required": ["error", "code"],
    "properties": {"error": {"type": "string"}, "code": {"type": "string"}},
}


def openapi_document(api: FastAPI, service: Service) -> Schema:
    document = get_openapi(title=api.title, version=api.version, routes=api.routes)
    models = service.repository.models
    requests: list[Schema] = []
    replies: list[Schema] = []
    examples: Schema = {}
    for model in models.values():
        for name, policy in model.default.policies.items():
            names = {"model": model.name} if len(models) > 1 else {}
            names |= {"policy": name} if len(model.default.policies) > 1 else {}
            title = f"{model.name}, {name}" if "policy" in names else model.name
            requests += _requests(policy, title, list(names), service.options.max_batch)
            replies += _replies(policy, title)
            examples |= _examples(policy, title, names)
        title = f"{model.name}: agents"
        requests.append(_agents_request(model.default, title, ["model"] if len(models) > 1 else []))
        replies.append(_agents_reply(model.default, title))
    act = {
        "summary": "The action for one observation, or for each of a batch or of several agents",
        "description": "The body is JSON, or msgpack with `Content-Type: application/msgpack`. "
        "The WebSocket at /ws takes the same bodies.",
        "operationId": "act",
        "requestBody": {"required": True, "content": _json({"anyOf": requests or [{}]}, examples=examples)},
        "responses": {"200": {"description": "The action.", "content": _json({"anyOf": replies or [{}]})}},
    }
    document["paths"] = {"/act": {"post": act}, **document["paths"]}
    for operations in document["paths"].values():
        for operation in operations.values():
            operation["responses"].pop("422", None)  # FastAPI's, whose form no reply here has.
            operation["responses"]["default"] = {"description": "An error.", "content": _json(_ERROR)}
    schemas = document.setdefault("components", {}).get("schemas", {})
    for unused in ("HTTPValidationError", "ValidationError"):
        schemas.pop(unused, None)
    if service.options.api_key:
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"key": []}]
    return document


def _requests(policy: ServedPolicy, title: str, required: list[str], max_batch: int) -> list[Schema]:
    runner = policy.runner
    observation = _space_schema(runner.spec.observation_space)
    options: Schema = {
        **_options(policy.model),
        "policy": {"enum": [runner.bundle.policy_id, *runner.spec.agents]},
        "explore": {"type": "boolean"} if "explore" in runner.spec.graphs else {"enum": [False]},
    }
    one = {"observation": observation, "state": _STATE, "reward": _REWARD, "episode_id": _ID}
    one |= {} if runner.masks.refusal else {"action_mask": _mask(runner.masks.width)}
    many = {f"{key}s": {**_list(schema), "maxItems": max_batch} for key, schema in one.items()} | options
    one |= options
    needed_for_one = ["observation", "state"] if runner.stateful else ["observation"]
    return [
        _object(title, one, [*needed_for_one, *required]),
        _object(f"{title}: batch", many, [*(f"{key}s" for key in needed_for_one), *required]),
    ]


def _options(model: str) -> Schema:
    return {
        "model": {"enum": [model]},
        "version": {"type": "string", "description": "By default, the newest or the pinned one."},
        "explore": {"type": "boolean"},
        "seed": {"type": "integer", "minimum": 0},
        "include": _list({"enum": ["dist_inputs", "value", "logp"]}),
        "request_id": _ID,
    }


def _mask(width: int) -> Schema:
    flat = {"type": ["array", "null"], "items": {"enum": [0, 1]}, "minItems": width, "maxItems": width}
    return {**flat, "description": "A 1 for each action that is allowed."}


def _agents_request(version: ServedVersion, title: str, required: list[str]) -> Schema:
    runners, policy = version.runners.values(), {"enum": list(version.runners)}
    masks = [_mask(runner.masks.width) for runner in runners if not runner.masks.refusal]
    fields = {
        "observations": _by_agent(
            {"anyOf": [_space_schema(runner.spec.observation_space) for runner in runners]}
        ),
        "states": {**_by_agent(_STATE), "type": ["object", "null"], "description": _STATES},
        "rewards": _by_agent(_REWARD),
        **({"action_masks": _by_agent({"anyOf": masks})} if masks else {}),
        "episode_id": _ID,
        "policy": {"anyOf": [policy, _by_agent(policy)]},
        **_options(version.names[0]),
    }
    return _object(title, fields, ["observations", *required])


def _agents_reply(version: ServedVersion, title: str) -> Schema:
    actions = [_space_schema(runner.spec.action_space) for runner in version.runners.values()]
    each: dict[str, Schema] = {
        "actions": {"anyOf": actions},
        "states": _TEXT,
        "dist_inputs": _list(_NUMBER),
        "values": _OPTIONAL_NUMBER,
        "logps": _OPTIONAL_NUMBER,
    }
    fields = {key: _by_agent(schema) for key, schema in each.items()}
    return _object(title, {**fields, "version": _TEXT, "request_id": _ID}, ["actions", "version"])


def _replies(policy: ServedPolicy, title: str) -> list[Schema]:
    one = {
        "action": _space_schema(policy.runner.spec.action_space),
        "state": _TEXT,
        "value": _OPTIONAL_NUMBER,
        "logp": _OPTIONAL_NUMBER,
        "version": _TEXT,
    }
    many = {f"{key}s": _list(schema) for key, schema in one.items()}
    return [
        _object(title, {**one, "dist_inputs": _list(_NUMBER), "request_id": _ID}, ["action", "version"]),
        _object(
            f"{title}: batch",
            {**many, "dist_inputs": _list(_list(_NUMBER)), "version": _TEXT, "request_id": _ID},
            ["actions", "version"],
        ),
    ]


def _examples(policy: ServedPolicy, title: str, names: dict[str, str]) -> Schema:
    space = policy.runner.spec.observation_space
    if sum(math.prod(leaf.shape) for _, leaf in leaves(space)) > _EXAMPLE_NUMBERS:
        return {
            title: {"summary": f"{title} (fill in the observation)", "value": {"observation": [], **names}}
        }
    observation = decode_json(encode_json(sample(space, np.random.default_rng(0))))
    state = {"state": None} if policy.runner.stateful else {}
    return {title: {"value": {"observation": observation, **state, **names}}}


def _space_schema(space: Space) -> Schema:
    if isinstance(space, Dict):
        parts = {key: _space_schema(item) for key, item in space.spaces.items()}
        return _object("Dict", parts, list(parts))
    if isinstance(space, Tuple):
        return _sequence([_space_schema(item) for item in space.spaces])
    schema: Schema
    if isinstance(space, Discrete):
        schema = {"type": "integer", "minimum": space.start, "maximum": space.start + space.n - 1}
    elif isinstance(space, Box | MultiBinary):
        # A Box's bounds are no part of the schema, since values beyond them are accepted.
        schema = {"type": "number" if isinstance(space, Box) and space.is_float else "integer"}
        for size in reversed(space.shape):
            schema = {**_list(schema), "minItems": size, "maxItems": size}
    else:
        schema = _sequence([_space_schema(Discrete(n)) for n in space.nvec])
    return {**schema, "description": str(space)}


def _sequence(items: list[Schema]) -> Schema:
    return {"type": "array", "prefixItems": items, "minItems": len(items), "maxItems": len(items)}


def _list(item: Schema) -> Schema:
    return {"type": "array", "items": item}


def _by_agent(item: Schema) -> Schema:
    return {"type": "object", "additionalProperties": item}


def _object(title: str, properties: Schema, required: list[str]) -> Schema:
    return {
        "title": title,
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": False,
    }


def _json(schema: Schema, **more: Any) -> Schema:
    return {"application/json": {"schema": schema, **more}}
