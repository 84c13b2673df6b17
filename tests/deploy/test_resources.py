import pytest

from headrace.deploy.resources import check_free, plan_shares, promised_nodes, replica_share
from headrace.protocol.errors import StartupError
from headrace.settings import Settings


@pytest.mark.parametrize(
    ("settings", "nodes", "share"),
    [
        ({}, [{"CPU": 8}], (1, 8, 8, 0)),
        ({"replicas": 3}, [{"CPU": 8}], (3, 2, 2, 0)),
        ({"replicas": 3}, [{"CPU": 2}], (3, 1, 0.6666, 0)),
        ({"replicas": 2, "threads": 2}, [{"CPU": 2}], (2, 2, 1, 0)),
        ({"replicas": 3}, [{}, {"CPU": 8}, {"CPU": 16}], (3, 4, 4, 0)),
        ({}, [{"CPU": 8, "GPU": 2}], (2, 1, 1, 1)),
        ({"replicas": 1}, [{"CPU": 8, "GPU": 2}], (1, 1, 1, 1)),
        ({"num_gpus": 0.3}, [{"CPU": 8, "GPU": 2}], (6, 1, 0.3, 0.3)),
        ({"tensor_parallel": 2}, [{"CPU": 8, "GPU": 3}] * 2, (2, 1, 1, 1)),
        ({"tensor_parallel": 2}, [{"CPU": 8}], (1, 4, 4, 0)),
        ({"backend": "cpu"}, [{"CPU": 8, "GPU": 2}], (1, 8, 8, 0)),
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


@pytest.mark.parametrize(
    ("settings", "live", "expected"),
    [
        ({"threads": 4, "replicas": 2, "max_replicas": 8}, [{}], (2, 4, 0)),
        ({"backend": "cuda", "max_replicas": 8}, [{}], (1, 0, 1)),
        ({"threads": 4}, [{"CPU": 8, "GPU": 2}], (2, 0, 1)),
    ],
)
def test_a_serve_config_may_come_before_its_workers(settings, live, expected):
    share = replica_share(Settings(**settings), promised_nodes(Settings(**settings), live))
    assert (share.replicas, 0 if share.num_gpus else share.num_cpus, share.num_gpus) == expected


def test_several_models_divide_the_cores_and_take_only_their_own_gpus():
    settings = Settings(model="a", models=[{"model": "b", "replicas": 0, "max_replicas": 3, "num_gpus": 0.5}])
    assert plan_shares(settings, [{"CPU": 8}]) == [(1, 2, 2, 0), (0, 2, 2, 0)]
    assert plan_shares(settings, [{"CPU": 8, "GPU": 4}]) == [(1, 1, 1, 1), (0, 1, 0.5, 0.5)]
    with pytest.raises(StartupError, match="need 2 GPUs"):
        check_free(Settings(model="a", models=[{"model": "b"}]), [{"CPU": 8, "GPU": 1}], {"CPU": 8, "GPU": 1})
