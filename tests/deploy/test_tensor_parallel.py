import psutil

from benchmarks.toy_model import save_toy_model
from headrace.deploy.cluster import run_cluster
from headrace.settings import Settings
from tests.engine.driving import REFERENCE, generated, make_engine, make_sequence, run


def test_two_ranks_give_the_tokens_of_one_even_if_one_is_killed(tmp_path):
    folder, sequence = save_toy_model(tmp_path), make_sequence("", [504, 505], 20, seed=3)
    run(make_engine(folder, **REFERENCE), sequence)
    with run_cluster(Settings(model=str(folder), tensor_parallel=2, port=0)) as cluster:
        processes = psutil.Process(cluster.driver.pid).children(recursive=True)
        (rank,) = [each for each in processes if "RankActor" in " ".join(each.cmdline())]
        fields = {"seed": 3, "max_tokens": 20, "ignore_eos": True, "min_token_interval_ms": 200}
        stream = cluster.client.stream([504, 505], **fields)
        next(stream)
        rank.kill()
        assert [event["type"] for event in stream.events()].count("placed") == 1
        assert stream.result().token_ids == generated(sequence)
