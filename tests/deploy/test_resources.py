import pytest

from headrace.deploy.resources import check_free, replica_share
from headrace.protocol.errors import StartupError
from headrace.settings import Settings


@pytest.mark.parametrize(
    ("settings", "nodes", "share"),
    [
        ({}, [{"CPU": 8}], (8, 8, 0)),
        ({"replicas": 3}, [{"CPU": 8}], (2, 2, 0)),
        ({"replicas": 3}, [{"CPU": 2}], (1, 0.6666, 0)),
        ({"replicas": 2, "threads": 2}, [{"CPU": 2}], (2, 1, 0)),
        ({"replicas": 3}, [{}, {"CPU": 8}, {"CPU": 16}], (4, 4, 0)),
        ({"replicas": 2}, [{"CPU": 8, "GPU": 2}], (1, 1, 1)),
        ({"backend": "cpu"}, [{"CPU": 8, "GPU": 2}], (8, 8, 0)),
    ],
)
def test_shares(settings, nodes, share):
    assert replica_share(Settings(**settings), nodes) == share


def test_too_few_gpus():
    with pytest.raises(StartupError, match="has 1"):
        replica_share(Settings(replicas=2), [{"CPU": 8, "GPU": 1}])


def test_a_busy_cluster_is_refused():
    check_free(Settings(threads=2), [{"CPU": 8}], {"CPU": 2})
    with pytest.raises(StartupError, match="need 8 CPUs, and Ray has 2 free"):
        check_free(Settings(), [{"CPU": 8}], {"CPU": 2})
