import orjson
import pytest

from headrace.protocol.errors import HeadraceError
from headrace.protocol.registry import Files, ModelRecord, Registry
from headrace.streams.registry import StoredRegistry
from headrace.streams.store import Store

pytestmark = pytest.mark.anyio
RECORD = ModelRecord({"model": "b"}, adapters={"red": "k"}, files={"k": Files("k", {"a": [1, 2]}, "/f")})


async def test_no_process_goes_back_to_an_earlier_revision(keyspace):
    redis = Store(keyspace).redis
    manager, stale, gateway = (StoredRegistry(redis, "c") for _ in range(3))
    assert await manager.write(registry := Registry({"b": RECORD}, revision=2))
    assert not await stale.write(Registry(revision=1))
    assert await gateway.read() == registry

    await manager.delete()  # as if Redis had lost it
    assert await stale.write(Registry(revision=1))
    assert await gateway.read() == registry
    await manager.renew()
    assert await stale.read() == registry


def test_unknown_fields_are_skipped_and_another_version_is_refused():
    stored = orjson.loads((registry := Registry({"b": RECORD})).to_json())
    stored["models"]["b"]["new"] = stored["models"]["b"]["files"]["k"]["new"] = 1
    assert Registry.from_json(orjson.dumps(stored)) == registry
    with pytest.raises(HeadraceError, match="version 2"):
        Registry.from_json(orjson.dumps(stored | {"v": 2}))
