import re
import tomllib
from pathlib import Path

import httpx
import pytest
from fastapi import FastAPI

from headrace.api.console_routes import page_routes, sign_in_routes
from headrace.api.tenants import RequireKey, Tenants
from headrace.settings import Settings

pytestmark = pytest.mark.anyio
ROOT = Path(__file__).parents[2]
FILES = sorted((ROOT / "headrace/api/console").iterdir())


@pytest.fixture
async def gateway():
    app, page = FastAPI(), page_routes()
    app.include_router(page)
    app.include_router(sign_in_routes())
    guarded = RequireKey(app, Tenants(Settings(api_key="main", api_keys="ada, bob")), page.routes)
    async with httpx.AsyncClient(transport=httpx.ASGITransport(guarded), base_url="http://gateway") as http:
        yield http


async def test_the_files_need_no_key_and_load_only_each_other(gateway):
    for file in FILES:
        reply = await gateway.get("/" if file.name == "index.html" else f"/console/{file.name}")
        policy = reply.headers["content-security-policy"]
        assert (
            reply.content == file.read_bytes() and "default-src 'none'" in policy and "unsafe" not in policy
        )
        for imported in re.findall('^import .* from "(.*)"', reply.text, re.MULTILINE):
            assert file.parent / imported in FILES
    for path in ("/console/tenant", "/console/other.js", "/console/..%2Ftenants.py"):
        assert (await gateway.get(path)).status_code == 401


async def test_each_key_has_its_own_tenant_however_it_is_sent(gateway):
    tenants = set()
    for key in ("main", "ada", "bob"):
        by_header = await gateway.get("/console/tenant", headers={"x-api-key": key})
        by_password = await gateway.get("/console/tenant", auth=("", key))
        assert by_header.json() == by_password.json()
        tenants.add(by_header.json()["tenant"])
    assert sorted(map(len, tenants)) == [0, 8, 8]


def test_the_package_has_every_file():
    data = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-data"]
    packaged = {file for pattern in data["headrace.api"] for file in (ROOT / "headrace/api").glob(pattern)}
    assert packaged >= set(FILES)
