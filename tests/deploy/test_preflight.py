import re
import tempfile
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

import pytest
import redis

from headrace.deploy.application import app
from headrace.deploy.preflight import check_host_tiers, check_redis
from headrace.deploy.redis_server import redis_socket, start_redis
from headrace.ops.memory import host_bytes
from headrace.protocol.cluster import ModelInfo, Order, ReplicaStatus, Report
from headrace.protocol.errors import StartupError
from headrace.settings import Settings
from headrace.streams.fitness import COMMANDS
from headrace.streams.keys import Keyspace
from headrace.streams.reader import Reader
from headrace.streams.store import Store
from headrace.streams.writer import Writer
from tests.serving import make_spec
from tests.streams.writing import write

NEEDED = [f"+{name}" for name in (*COMMANDS, "PUBLISH", "SUBSCRIBE", "UNSUBSCRIBE")]
NAMES = [f"{sign}{prefix}:default:*" for sign in "~&" for prefix in ("headrace", "headrace-control")]


@pytest.fixture(scope="module")
def socket():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, start_redis(Path(folder)) as server:
        yield redis_socket(Path(folder))
        server.kill()


@pytest.fixture
def admin(socket):
    with redis.Redis(unix_socket_path=str(socket)) as client:
        yield client
        client.config_set("maxmemory-policy", "noeviction")


@pytest.fixture
def url_with(admin, socket):
    def url_with(*rules):
        admin.execute_command("ACL", "SETUSER", "user", "reset", "resetchannels", "on", ">hunter2", *rules)
        return f"unix://user:hunter2@{socket}"

    return url_with


def refusal(url):
    with pytest.raises(StartupError) as caught:
        check_redis(Settings(redis_url=url))
    assert "hunter2" not in caught.value.message
    return caught.value.message


def test_the_embedded_redis_has_a_memory_limit(admin):
    assert 0 < admin.info()["maxmemory"] <= 1 << 30


def test_the_least_acl_passes_with_a_warning_and_leaves_no_key(admin, url_with, caplog):
    check_redis(Settings(redis_url=url_with(*NEEDED, *NAMES)))
    assert "neither INFO nor CONFIG" in caplog.text and admin.keys() == []


@pytest.mark.anyio
async def test_the_least_acl_is_enough_for_a_streams_life(admin, url_with):
    keyspace = Keyspace(url_with(*NEEDED, *NAMES))
    store, writer = Store(keyspace), Writer(keyspace)
    subscriber = store.subscriber()
    await store.reserve("key", "digest", [])
    await store.create(specs := [make_spec() for _ in range(3)])
    events = Reader(store, subscriber, silence_s=3600).events(specs[0].id)
    await anext(events)
    await store.order(["a"], Order("report"))
    report = Report(ReplicaStatus("a", "n", 1, "cpu", "v", "d", 1, 16), ModelInfo("f", 9, 9))
    writer.send([replace(write(await store.claim(specs[0].id), 1, 1), first_token_ms=1.0)], "c", report)
    await store.lead("c", "a", 1000)
    await store.lease_older_records()
    await store.cancel(specs[0].id)
    await store.lease([specs[1].id], [specs[0].id])
    await store.discard([specs[2].id])
    assert [event["type"] async for event in events] == ["tokens", "end"]
    await subscriber.close()
    assert store.num_errors == writer.num_errors == 0
    admin.flushall()


def test_every_command_of_the_scripts_is_checked():
    scripts = "".join(each.read_text() for each in files("headrace.streams").iterdir() if ".lua" in each.name)
    assert {"XADD", "HMGET"} < set(re.findall(r"redis\.call\(\s*'(\w+)'", scripts)) <= set(COMMANDS)


@pytest.mark.parametrize("rule", NEEDED)
def test_a_command_that_the_acl_lacks_is_named(url_with, rule):
    assert refusal(url_with("+@all", f"-{rule[1:]}", *NAMES)).endswith(f"the commands {rule[1:]}.")


@pytest.mark.parametrize("rule", NAMES)
def test_keys_and_channels_that_the_acl_lacks_are_named(url_with, rule):
    message = refusal(url_with("+@all", *(each for each in NAMES if each != rule)))
    assert f"allow the {'keys' if rule[0] == '~' else 'channels'} headrace:default:*" in message


@pytest.mark.parametrize("forbidden", ["-config", "-info"])
def test_an_evicting_policy_is_named(admin, url_with, forbidden):
    admin.config_set("maxmemory-policy", "volatile-lru")
    assert "maxmemory-policy is volatile-lru" in refusal(url_with("+@all", forbidden, *NAMES))


def test_a_serve_config_is_checked_too(admin, url_with):
    admin.config_set("maxmemory-policy", "allkeys-lru")
    with pytest.raises(StartupError, match="allkeys-lru"):
        app({"redis_url": url_with("+@all", *NAMES), "allow_unauthenticated": True})


def test_a_redis_that_may_still_be_starting_passes_but_not_a_wrong_password(url_with, tmp_path, caplog):
    check_redis(Settings(redis_url=f"unix://{tmp_path}/none"), may_be_away=True)
    assert "have not been checked" in caplog.text
    with pytest.raises(StartupError, match="invalid username-password"):
        check_redis(Settings(redis_url=url_with().replace("hunter2", "wrong")), may_be_away=True)


def test_host_tiers_must_fit_the_machine_together():
    size = 0.4 * host_bytes() / 2**30
    check_host_tiers(Settings(replicas=2, kv_offloading_size=size))
    with pytest.raises(StartupError, match="is for each replica"):
        check_host_tiers(Settings(replicas=2, prefill_replicas=1, kv_offloading_size=size))
