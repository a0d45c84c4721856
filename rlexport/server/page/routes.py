"""The page's files, and what it asks of the server beside /models and /act. None of it is public."""

from importlib.resources import files

import numpy as np
from fastapi import APIRouter, Request, Response

from rlexport.errors import Error, brief
from rlexport.formats.spaces.sampling import sample
from rlexport.formats.spec import spec_to_json
from rlexport.formats.summary import policy_rows, source_rows
from rlexport.server.http.messages import json_response
from rlexport.server.service import Service

router = APIRouter(include_in_schema=False)

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_FILES = {
    file.name: (file.read_bytes(), _TYPES[suffix])
    for file in files(__package__).iterdir()
    if (suffix := file.name.rpartition(".")[2]) in _TYPES
}
_HEADERS = {
    "content-security-policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


@router.get("/")
async def page() -> Response:
    return await page_file("index.html")


@router.get("/docs")
async def docs() -> Response:
    """Return Swagger UI's page. FastAPI's own stays blank without the internet."""
    return Response(_FILES["docs.html"][0], media_type="text/html")


@router.get("/page/policy")
async def page_policy(request: Request, model: str, version: str, policy: str | None = None) -> Response:
    """Return a policy, by default the version's first, with a new random observation."""
    service: Service = request.app.state.service
    served = await service.repository.find_version(model, version)
    spec = served.spec
    name = next(iter(spec.policies)) if policy is None else spec.choose_policy(policy)
    content = {
        "name": name,
        "names": list(spec.policies),
        "spec": spec_to_json(spec)["policies"][name],
        "algorithm": spec.source.algorithm,
        "stateful": spec.policies[name].stateful,
        "usesReward": spec.policies[name].uses_reward,
        "takesMask": served.runners[name].masks.refusal is None,
        "runsOn": f"{served.engine.name} on {served.engine.device}",
        "facts": [*source_rows(spec.source), *policy_rows(spec.policies[name]), ("artifact", spec.id)],
        "observation": sample(spec.policies[name].observation_space, np.random.default_rng()),
        "needsKey": service.options.api_key is not None,
    }
    return json_response(content)


@router.get("/page/{name}")
async def page_file(name: str) -> Response:
    if name not in _FILES:
        raise Error("not-found", f"The page has no file {brief(name)}.")
    content, media_type = _FILES[name]
    return Response(content, headers=_HEADERS, media_type=media_type)
