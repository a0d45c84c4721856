"""The OpenAPI document, with the spaces of the policies that are loaded at this moment."""

import math
from typing import Any

import numpy as np
from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi

from rlexport.formats.codecs import decode_json, encode_json
from rlexport.formats.spaces import Box, Dict, Discrete, MultiBinary, Space, Tuple, leaves
from rlexport.formats.spaces.sampling import sample
from rlexport.server.model import ServedPolicy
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
_REWARD = {"type": ["number", "null"], "description": "What the previous action earned."}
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
    act = {
        "summary": "The action for one observation, or for each of a batch",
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
        "model": {"enum": [policy.model]},
        "version": {"type": "string", "description": "By default, the newest or the pinned one."},
        "policy": {"enum": [runner.bundle.policy_id, *runner.spec.agents]},
        "explore": {"type": "boolean"} if "explore" in runner.spec.graphs else {"enum": [False]},
        "seed": {"type": "integer", "minimum": 0},
        "include": _list({"enum": ["dist_inputs", "value", "logp"]}),
    }
    one = {"observation": observation, "state": _STATE, "reward": _REWARD, **options}
    many = {
        "observations": {**_list(observation), "maxItems": max_batch},
        "states": _list(_STATE),
        "rewards": _list(_REWARD),
        **options,
    }
    needed_for_one = ["observation", "state"] if runner.stateful else ["observation"]
    return [
        _object(title, one, [*needed_for_one, *required]),
        _object(f"{title}: batch", many, [*(f"{key}s" for key in needed_for_one), *required]),
    ]


def _replies(policy: ServedPolicy, title: str) -> list[Schema]:
    action, text = _space_schema(policy.runner.spec.action_space), {"type": "string"}
    one = {
        "action": action,
        "state": text,
        "value": _OPTIONAL_NUMBER,
        "logp": _OPTIONAL_NUMBER,
        "version": text,
    }
    many = {f"{key}s": _list(schema) for key, schema in one.items()}
    return [
        _object(title, {**one, "dist_inputs": _list(_NUMBER)}, ["action", "version"]),
        _object(
            f"{title}: batch",
            {**many, "dist_inputs": _list(_list(_NUMBER)), "version": text},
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
