from benchmarks import limits
from benchmarks.timing import Timing
from benchmarks.workloads import Tokens
from headrace.models.blank import build_blank
from headrace.models.config import read_config
from tests.models.shapes import SHAPES
from tests.tiny_models import load_with_transformers, save_tiny_model


class TenTokensASecond:
    def run(self, callers):
        return [Timing(0.0, 64, chunks=[1.0], ended=1 + (each.max_tokens - 1) / 10) for each in callers[0]]


def test_the_bandwidth_limit_counts_only_the_chosen_experts(tmp_path, monkeypatch):
    folder = save_tiny_model(tmp_path, **SHAPES["mixtral"])  # two of four experts
    matrices = {
        name: each for name, each in load_with_transformers(folder).named_parameters() if each.dim() > 1
    }
    del matrices["model.embed_tokens.weight"]
    routers = [each for name, each in matrices.items() if name.endswith(".gate.weight")]
    active = sum(each.numel() // (2 if "experts" in name else 1) for name, each in matrices.items())
    active -= sum(each.numel() for each in routers)

    monkeypatch.setattr(limits.machine, "describe", lambda: {"read_gb_s": 40 * active / 1e9})
    figures = dict(limits.bandwidth(TenTokensASecond(), Tokens(300), build_blank(read_config(folder)), 16))
    assert figures["Active weights, millions"] == active / 1e6
    assert round(figures["That over the limit, %"]) == 50
