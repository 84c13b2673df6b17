from headrace.protocol.tally import Tally
from headrace.replica.timeline import Timeline
from tests.serving import make_spec


def sums(tally, *names):
    return [tally.get(name) for name in names]


def test_a_stream_that_moves_counts_each_phase_once():
    spec, first, second = make_spec(), Tally(), Tally()
    lost = Timeline(spec, 10, False, first)
    lost.admit(11, num_cached=0)
    lost.note_first_token(13)
    resumed = Timeline(spec, 10, True, second)
    resumed.admit(20, num_cached=2)
    resumed.note_first_token(21)
    resumed.end("length", 25, num_tokens=7, first_token_ms=3000)
    phases = "queue", "prefill", "first_token", "decode", "per_token", "whole"
    assert sums(first, *phases) == [1, 2, 3, None, None, None]
    assert sums(second, *phases) == [None, None, None, 12, 2, 15]


def test_a_stream_that_times_out_in_the_queue_has_no_later_phase():
    Timeline(make_spec(), 10, False, tally := Tally()).end("timeout", 12, num_tokens=0, first_token_ms=None)
    assert sums(tally, "whole", "ended timeout", "inference", "decode") == [2, 1, None, None]
