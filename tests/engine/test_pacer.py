import pytest

from headrace.engine.groups import FullGroup
from headrace.engine.pacer import Pacer
from headrace.engine.scheduler import Scheduler
from headrace.engine.slots import Slots
from tests.engine.driving import make_sequence, random_ids
from tests.engine.fake_engine import make_cache


def simulate(seconds_per_token, num_streams, target_s=0.16):
    """Reads a prompt of 4,096 tokens beside running streams, on a modelled clock. Gives the steps' times."""
    pacer, slots = Pacer(target_s, even_position=3000, most_rows=512), Slots(64, 8192, 300)
    scheduler, steps = Scheduler(slots, make_cache([FullGroup(4000, 64)])), []

    def step():
        scheduler.allocate()
        counts = scheduler.schedule_tokens(pacer.budget(slots))
        assert counts[:num_streams].all()
        plan = slots.advance(counts, 0 * counts)
        positions = [
            at for end, count in zip(plan.ends, counts, strict=True) for at in range(end - count, end)
        ]
        if steps:
            pacer.observe(*steps[-1])
        steps.append((plan, seconds_per_token * sum(1 + 1.3 * position / 3000 for position in positions)))

    for number in range(num_streams):
        scheduler.add(make_sequence(str(number), [number], max_tokens=4000))
    step()
    scheduler.add(make_sequence("long", random_ids(4096)))
    while slots.starts[num_streams] < 4096:
        step()
    return [seconds for _, seconds in steps[1:]]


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
