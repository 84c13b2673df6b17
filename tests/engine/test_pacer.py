import pytest

from headrace.engine.block_pool import BlockPool
from headrace.engine.pacer import Pacer
from headrace.engine.scheduler import Scheduler
from tests.engine.driving import make_sequence, random_ids


def simulate(seconds_per_token, num_streams, target_s=0.16):
    """Reads a prompt of 4,096 tokens beside running streams, on a modelled clock. Gives the steps' times."""
    pacer, scheduler = Pacer(target_s, even_position=3000), Scheduler(BlockPool(4000), 64)
    streams = [make_sequence(str(i), [i]) for i in range(num_streams)]
    prompt, times = make_sequence("long", random_ids(4096)), []

    def step():
        chunks, _ = scheduler.schedule(pacer.budget(scheduler.running, scheduler.waiting, 512))
        assert set(streams) <= {chunk.sequence for chunk in chunks}
        positions = [position for _, start, end in chunks for position in range(start, end)]
        seconds = seconds_per_token * sum(1 + 1.3 * position / 3000 for position in positions)
        for chunk in chunks:
            scheduler.mark_computed(chunk)
        for stream in streams:
            stream.token_ids.append(0)
        pacer.observe(chunks, seconds)
        return seconds

    for stream in streams:
        scheduler.add(stream)
    step()
    scheduler.add(prompt)
    while prompt.gap:
        times.append(step())
    return times


@pytest.mark.parametrize("seconds_per_token", [0.0004, 0.001, 0.003])
def test_steps_come_near_the_target_on_any_machine(seconds_per_token):
    times = simulate(seconds_per_token, num_streams=4)
    assert max(times) < 0.2
    assert sum(times) / len(times) > 0.13


def test_a_prompt_advances_where_the_streams_alone_exceed_the_target():
    assert len(simulate(0.02, num_streams=60)) <= 4096 // 12 + 1


@pytest.mark.parametrize(("num_streams", "target_s"), [(0, 0.16), (1, 0)])
def test_steps_are_full_where_nobody_waits_or_pacing_is_off(num_streams, target_s):
    assert len(simulate(0.001, num_streams, target_s)) <= 9
