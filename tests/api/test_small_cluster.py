"""A cluster with every limit low, three API keys, its own defaults, and a Redis behind TLS and a password."""

import os
import signal
import subprocess
from contextlib import suppress

import httpx
import psutil
import pytest
import redis

import headrace
from benchmarks.ray_head import free_ports
from headrace.deploy.cluster import run_cluster
from headrace.deploy.redis_server import find_redis
from headrace.settings import Settings
from tests.serving import ADMIN_ROUTES, eventually, is_idle

KEY, ADA, BOB, PASSWORD = "s3cret", "s3cret-ada", "s3cret-bob", "s3cret-redis"
ENDLESS = {"max_tokens": 120, "ignore_eos": True}


@pytest.fixture(scope="module")
def guarded_redis(tmp_path_factory):
    folder, (port,) = tmp_path_factory.mktemp("tls"), free_ports(1)
    certify = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=test"
    subprocess.run([*certify.split(), "-addext", "subjectAltName=IP:127.0.0.1"], cwd=folder, check=True)
    options = f"--bind 127.0.0.1 --port 0 --tls-port {port} --tls-cert-file cert --tls-key-file key"
    options += f" --tls-auth-clients no --requirepass {PASSWORD}"
    url = f"rediss://:{PASSWORD}@127.0.0.1:{port}?ssl_ca_certs={folder}/cert"

    def answers():
        with suppress(redis.ConnectionError), redis.Redis.from_url(url) as client:
            return client.ping()

    with subprocess.Popen([find_redis(), *options.split()], cwd=folder) as server:
        try:
            eventually(answers)
            yield url
        finally:
            server.kill()


@pytest.fixture(scope="module")
def small(smollm, guarded_redis):
    limits = {"max_num_seqs": 1, "max_queued_streams": 1, "kv_cache_tokens": 128, "max_prompt_ratio": 0}
    defaults = {"temperature": 0, "max_tokens": 3}
    settings = Settings(
        model=str(smollm),
        port=0,
        api_key=KEY,
        api_keys=f"{ADA}, {BOB}",
        redis_url=guarded_redis,
        namespace="small",
        override_generation_config=defaults,
        **limits,
    )
    with run_cluster(settings) as running:
        yield running


@pytest.fixture
def client(small):
    return small.client


@pytest.fixture
def tenants(small):
    with headrace.Client(small.url, api_key=ADA) as ada, headrace.Client(small.url, api_key=BOB) as bob:
        yield ada, bob, small.client


@pytest.fixture
def http(client):
    with httpx.Client(
        base_url=client.address, headers={"authorization": f"Bearer {KEY}"}, trust_env=False
    ) as http:
        yield http


def test_the_key_guards_all_but_the_probes_and_the_consoles_files(client, http):
    for wrong in (b"", b"Bearer nope", b"Bearer \xff", KEY.encode()):
        paths = ("/v1/models", "/console/tenant", "/metrics", "/openapi.json", "/ready")
        statuses = [http.get(path, headers={"authorization": wrong}).status_code for path in paths]
        assert statuses == [401, 401, 401, 401, 200]
        assert http.get("/", headers={"authorization": wrong}).status_code == 200
    with pytest.raises(headrace.AuthenticationError):
        headrace.Client(client.address).generate("Hi")
    assert KEY not in http.get("/v1/cluster").text


def test_a_browser_may_give_the_key_as_a_password_but_not_for_another_site(client, http):
    sites = ({}, {"origin": client.address}, {"origin": "http://other.test"}, {"sec-fetch-site": "same-site"})
    statuses = [http.get("/v1/cluster", auth=("", KEY), headers=each).status_code for each in sites]
    assert statuses == [200, 200, 401, 401]


def test_a_tenants_streams_are_its_own(tenants):
    ids = [each.submit("Hi", idempotency_key="same")[0] for each in tenants]
    assert len(set(ids)) == 3
    for owner, stream_id in zip(tenants, ids, strict=True):
        assert owner.attach(stream_id).result().finish_reason == "length"
        for other in set(tenants) - {owner}:
            with pytest.raises(headrace.NotFoundError):
                other.attach(stream_id).result()
            with pytest.raises(headrace.NotFoundError):
                other.cancel(stream_id)


def test_a_poll_shows_nothing_of_another_tenant(tenants, http):
    stream_id = tenants[0].generate("Hi").id
    news = http.post("/v1/events", json={"after": {stream_id: -1}}).json()
    assert (news["events"], news["unknown"]) == ({}, [stream_id])


def test_a_tenants_cache_and_context_keys_are_its_own(tenants):
    def contexts():
        return tenants[0].cluster()["replicas"][0]["contexts"]

    for each in tenants:
        turns = [each.generate([600] * 20, context_key="same") for _ in range(2)]
        assert [turn.usage.cached_tokens for turn in turns] == [0, 16]
    for left, each in zip((3, 2, 1), tenants, strict=True):
        eventually(lambda left=left: contexts() == left)
        each.release("same")
    eventually(lambda: contexts() == 0)


def test_a_request_overrides_the_servers_defaults(client):
    first, second, longer = (client.generate("The sea", **fields) for fields in ({}, {}, {"max_tokens": 5}))
    assert first.seed != second.seed
    assert first.token_ids == second.token_ids == longer.token_ids[:3]
    assert len(longer.tokens) == 5


def test_a_prompt_above_the_pool_is_refused_at_once(client):
    with pytest.raises(headrace.InvalidRequestError, match=r"200 tokens.*128"):
        client.generate([504] * 200)
    assert client.generate([504] * 127).finish_reason == "length"


def test_a_full_queue_answers_429_and_a_cancel_makes_room(client, http):
    eventually(lambda: is_idle(client))
    replica = psutil.Process(client.cluster()["replicas"][0]["pid"])
    replica.suspend()
    try:
        running, queued = client.submit("Hi", n=2)
        refused = http.post("/v1/completions", json={"prompt": "Hi", "stream": True})
        client.cancel(queued)
        (admitted,) = client.submit("Hi")
    finally:
        replica.resume()
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    reasons = [client.attach(each).result().finish_reason for each in (running, queued, admitted)]
    assert reasons == ["length", "cancelled", "length"]


def test_a_disconnect_while_queued_frees_the_place(client, http):
    eventually(lambda: is_idle(client))
    replica = psutil.Process(client.cluster()["replicas"][0]["pid"])
    replica.suspend()
    try:
        client.submit("Hi")
        with pytest.raises(httpx.ReadTimeout):
            http.post("/v1/completions", json={"prompt": "Hi"}, timeout=0.3)
        eventually(lambda: client.cluster()["router"]["open"] == 1, timeout=3)
    finally:
        replica.resume()


def test_a_request_field_among_the_stream_options_is_refused(http):
    reply = http.post("/v1/completions", json={"prompt": "Hi", "stream_options": {"min_confidence": 0.9}})
    assert reply.status_code == 400 and "min_confidence" in reply.text


def test_it_answers_503_while_its_replica_restarts_and_the_open_stream_goes_on(client, http):
    eventually(lambda: is_idle(client))
    expected = client.generate("The sea", **ENDLESS)
    pid = client.cluster()["replicas"][0]["pid"]
    with client.stream("The sea", **ENDLESS) as stream:
        next(stream)
        os.kill(pid, signal.SIGKILL)
        eventually(lambda: http.get("/ready").status_code == 503)
        assert http.post("/v1/completions", json={"prompt": "Hi"}).status_code == 503
        result = stream.result()
    assert (result.token_ids, result.text) == (expected.token_ids, expected.text)
    assert result.replica != expected.replica


def test_no_secret_reaches_a_log_or_a_reply(small, http):
    assert all(KEY not in http.get(path).text for path in ("/v1/cluster", "/metrics", "/v1/models"))
    logs = [small.folder / "driver.log", *(small.folder / "ray/session_latest/logs").rglob("*.*")]
    assert len(logs) > 10
    assert [log.name for log in logs if log.is_file() and KEY.encode() in log.read_bytes()] == []


def test_a_stored_response_is_only_its_tenants(small):
    def ask(key, method, path, **body):
        headers = {"authorization": f"Bearer {key}"}
        url = f"{small.url}/v1/responses{path}"
        return httpx.request(method, url, json=body or None, headers=headers, trust_env=False, timeout=60)

    made = ask(ADA, "POST", "", input="Hi.").json()
    item = {"id": made["output"][0]["id"]}
    for key in (BOB, KEY):
        for method, path in (("GET", ""), ("GET", "/input_items"), ("POST", "/cancel"), ("DELETE", "")):
            assert ask(key, method, f"/{made['id']}{path}").status_code == 404
        assert ask(key, "POST", "", input="More.", previous_response_id=made["id"]).status_code == 400
        assert ask(key, "POST", "", input=[item]).status_code == 404
    assert ask(ADA, "GET", f"/{made['id']}").json() == made


def test_without_an_admin_key_no_key_opens_its_routes(http):
    for method, route in ADMIN_ROUTES:
        assert http.request(method, route).status_code == 403
        assert http.request(method, route, headers={"authorization": ""}).status_code in (401, 403)
