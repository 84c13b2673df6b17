"""The routes and the runner, on a real HTTP server and Redis. In place of a model, a route echoes."""

import asyncio
import json
import socket
from collections import Counter
from contextlib import AsyncExitStack

import httpx
import openai
import uvicorn
from fastapi import APIRouter, FastAPI, Request
from fastapi.responses import JSONResponse

from headrace.api.batches.batch_routes import batch_routes
from headrace.api.batches.file_routes import file_routes
from headrace.api.batches.runner import Runner
from headrace.api.bodies import read_request
from headrace.api.tenants import RequireKey, Tenants, tenant
from headrace.api.uploads import BudgetUploads
from headrace.api.wire import error_response
from headrace.protocol.errors import HeadraceError
from headrace.protocol.requests import CompletionRequest
from headrace.settings import Settings
from headrace.streams.client import RedisClient

URL, SLOTS, MIB = "/v1/completions", 4, 1 << 20


def line(custom_id, prompt=None, **fields):
    body = {"prompt": prompt or f"prompt {custom_id}", **fields}
    return {"custom_id": custom_id, "method": "POST", "url": URL, "body": body}


def jsonl(rows):
    lines = (row if isinstance(row, str) else json.dumps(row, ensure_ascii=False) for row in rows)
    return "".join(f"{each}\n" for each in lines)


class Rig:
    """A prompt that begins with "wait" waits for `open`. `failures` has errors to raise first, by prompt."""

    def __init__(self, keyspace):
        self.keyspace, self.stack, self.redis = keyspace, AsyncExitStack(), RedisClient(keyspace)
        self.open, self.failures = asyncio.Event(), {}
        self.requests, self.waiting = [], Counter()  # by tenant
        self.stack.push_async_callback(self.redis.aclose)

    async def start(self, runs=True, **settings):
        self.settings = Settings(api_key="ada", api_keys="bob", **settings)
        self.runner = self.add_runner(runs)
        app = FastAPI(exception_handlers={HeadraceError: lambda http, error: error_response(error)})
        app.include_router(file_routes(self.runner.files, self.settings))
        app.include_router(batch_routes(self.runner))
        self.uploads = BudgetUploads(app, 4 * MIB)
        guarded = RequireKey(self.uploads, Tenants(self.settings))
        config = uvicorn.Config(guarded, lifespan="off", log_config=None, ws="none")
        config.load()
        server, listener = uvicorn.Server(config), socket.create_server(("127.0.0.1", 0))
        server.lifespan, self.address = config.lifespan_class(config), listener.getsockname()
        await server.startup([listener])
        self.stack.callback(server.servers[0].close)
        url, enter = f"http://127.0.0.1:{self.address[1]}/v1", self.stack.enter_async_context
        plain = {"trust_env": False, "verify": False}  # there is no TLS, and loading certificates is slow
        self.ada = await enter(
            openai.AsyncOpenAI(
                base_url=url,
                api_key="ada",
                max_retries=0,
                http_client=openai.DefaultAsyncHttpxClient(**plain),
                _strict_response_validation=True,
            )
        )
        self.bob = self.ada.with_options(api_key="bob")
        self.http = await enter(
            httpx.AsyncClient(base_url=url, headers={"authorization": "Bearer ada"}, **plain)
        )

    def add_runner(self, runs=True):
        routes = APIRouter()
        routes.post(URL)(self._complete)
        runner = Runner(self.settings, self.redis, [routes], lambda: asyncio.sleep(0, SLOTS))
        self.stack.push_async_callback(runner.hand_over)
        if runs:
            runner.start()
        return runner

    async def _complete(self, http: Request):
        request, _ = await read_request(http, CompletionRequest)
        self.requests.append(request)
        if errors := self.failures.get(request.prompt):
            raise errors.pop(0)
        if request.prompt.startswith("wait"):
            self.waiting[tenant.get()] += 1
            try:
                await self.open.wait()
            finally:
                self.waiting[tenant.get()] -= 1
        usage = {"prompt_tokens": 3, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 1}}
        return JSONResponse({"text": request.prompt, "usage": usage})

    async def upload(self, content, name="in.jsonl", api=None, **fields):
        return await (api or self.ada).files.create(file=(name, content), **{"purpose": "batch"} | fields)

    async def submit(self, rows, api=None, **fields):
        file = await self.upload(rows if isinstance(rows, bytes) else jsonl(rows).encode(), api=api)
        fields = {"input_file_id": file.id, "endpoint": URL, "completion_window": "24h"} | fields
        return await (api or self.ada).batches.create(**fields)

    async def watch(self, batch, condition, api=None):
        async with asyncio.timeout(60):
            while not condition(batch := await (api or self.ada).batches.retrieve(batch.id)):
                await asyncio.sleep(0.02)
        return batch

    async def ended(self, batch, api=None):
        ends = ("completed", "failed", "cancelled", "expired")
        return await self.watch(batch, lambda now: now.status in ends, api)

    async def read(self, file_id):
        """By `custom_id`, of which none may come twice."""
        text = (await self.ada.files.content(file_id)).text if file_id else ""
        records = [json.loads(each) for each in text.splitlines()]
        by_id = {record["custom_id"]: record for record in records}
        assert len(by_id) == len(records)
        return by_id

    async def used(self):
        return int(await self.redis.hget(f"{self.keyspace.storage()}:used", "all") or 0)
