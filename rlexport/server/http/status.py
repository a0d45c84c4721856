"""Health, metrics, and what is served."""

import asyncio
from typing import Any

from fastapi import APIRouter, Request, Response

from rlexport.errors import Error
from rlexport.formats.spec import spec_to_json
from rlexport.server.http.messages import json_response
from rlexport.server.model import Model, ServedVersion
from rlexport.server.service import Service

router = APIRouter()


@router.head("/healthz", include_in_schema=False)
@router.get("/healthz", summary="Whether the process and its engines work")
async def healthz(request: Request) -> Response:
    request.app.state.service.health.require()
    return json_response({"status": "ok"})


@router.head("/readyz", include_in_schema=False)
@router.get("/readyz", summary="Whether to send requests here")
async def readyz(request: Request) -> Response:
    service: Service = request.app.state.service
    service.health.require()
    if not service.ready:
        raise Error("busy", "The server is shutting down." if service.draining else "No model is loaded yet.")
    return json_response({"status": "ok"})


@router.get("/metrics", summary="Prometheus metrics", response_class=Response)
async def metrics(request: Request) -> Response:
    service: Service = request.app.state.service
    return Response(await asyncio.to_thread(service.render_metrics), media_type="text/plain; version=0.0.4")


@router.get("/models", summary="Every model, with its versions, policies, spaces, provenance and assumptions")
async def models(request: Request) -> Response:
    service: Service = request.app.state.service
    return json_response({"models": [_model(item) for _, item in sorted(service.repository.models.items())]})


@router.get("/models/{name}", summary="One version of a model, by default the one that answers")
async def model(request: Request, name: str, version: str | None = None) -> Response:
    service: Service = request.app.state.service
    return json_response({"name": name, **_version(await service.repository.find_version(name, version))})


def _model(model: Model) -> dict[str, Any]:
    versions = [_version(item) for item in model.loaded]
    loaded = {(item["version"], item["artifact"]) for item in versions}
    versions += [
        {"version": item.label, "artifact": item.artifact, "loaded": False}
        for item in model.stored
        if (item.label, item.artifact) not in loaded
    ]
    return {
        "name": model.name,
        "version": versions[0]["version"],
        "pinned": model.pinned,
        "shares": model.shares,
        "versions": versions,
    }


def _version(version: ServedVersion) -> dict[str, Any]:
    return {
        "version": version.label,
        "artifact": version.artifact,
        "loaded": True,
        "engine": version.engine.name,
        "device": version.engine.device,
        "spec": spec_to_json(version.spec),
    }
