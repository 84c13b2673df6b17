"""The OpenAPI description. Routes read their own bodies, so FastAPI cannot see their schemas."""

from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from headrace.api.anthropic.request import CountRequest, MessagesRequest
from headrace.api.batches.requests import FILE_FORM, BatchRequest
from headrace.api.responses.request import ResponsesRequest
from headrace.protocol import admin, queries, requests, reranking

_BODIES: dict[str, type[BaseModel]] = {
    "/v1/chat/completions": requests.ChatRequest,
    "/v1/completions": requests.CompletionRequest,
    "/v1/messages": MessagesRequest,
    "/v1/messages/count_tokens": CountRequest,
    "/v1/responses": ResponsesRequest,
    "/v1/batches": BatchRequest,
    "/v1/streams": requests.StreamRequest,
    "/v1/embeddings": queries.EmbeddingRequest,
    "/v1/rerank": reranking.RerankRequest,
    "/v1/score": reranking.ScoreRequest,
    "/v1/events": queries.PollRequest,
    "/tokenize": queries.TokenizeRequest,
    "/detokenize": queries.DetokenizeRequest,
    "/apply-template": queries.TemplateRequest,
    "/v1/load_lora_adapter": admin.LoadAdapter,
    "/v1/unload_lora_adapter": admin.UnloadAdapter,
    "/update_weights_from_disk": admin.UpdateFromDisk,
    "/update_weights_from_upload": admin.UpdateFromUpload,
    "/sleep": admin.Sleep,
    "/wake_up": admin.Wake,
    "/v1/models": admin.AddModel,
}


def describe(app: FastAPI) -> dict[str, Any]:
    spec = get_openapi(title="Headrace", version=version("headrace"), routes=app.routes)
    references, schemas = models_json_schema(
        [(kind, "validation") for kind in _BODIES.values()], ref_template="#/components/schemas/{model}"
    )
    for path, kind in _BODIES.items():
        content = {"application/json": {"schema": references[kind, "validation"]}}
        spec["paths"][path]["post"]["requestBody"] = {"required": True, "content": content}
    form = {"multipart/form-data": {"schema": FILE_FORM}}
    spec["paths"]["/v1/files"]["post"]["requestBody"] = {"required": True, "content": form}
    for operation in (each for path in spec["paths"].values() for each in path.values()):
        operation["responses"].pop("422", None)
        operation["responses"]["default"] = {"description": "An error, in the shape of the route's dialect"}
    schemes = {"key": {"type": "http", "scheme": "bearer"}}
    return spec | {
        "components": {"schemas": schemas["$defs"], "securitySchemes": schemes},
        "security": [{"key": []}, {}],
    }
