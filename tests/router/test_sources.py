"""The router's choice between waiting, pulling and computing, from replicas' reports."""

from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from headrace.protocol.blocks import BLOCK_SIZE, hash_blocks, is_sampled
from headrace.protocol.cluster import Route, Ticket
from headrace.router.index import PrefixIndex
from headrace.router.roster import Roster
from headrace.router.view import ReplicaView
from tests.router.rig import report

HASHES = hash_blocks(b"", range(250 * BLOCK_SIZE))
TICKET = Ticket("s", 4000, HASHES)


class Cluster:
    def __init__(self):
        self.roster = Roster(10, lambda name: True)

    def report(self, name, device=0, below=None, status=None, **fields):
        """It holds so many of the ticket's blocks in each tier."""
        sampled = {
            tier: [each.hex() for each in HASHES[:n] if is_sampled(each)] for tier, n in (below or {}).items()
        }
        fields = {
            "address": name,
            "stored": [each.hex() for each in HASHES[:device]],
            "stored_below": sampled,
        } | fields
        made = report(name, max_num_seqs=8, **fields)
        status = replace(made.status, prompt_tokens_per_s=1000, **status or {})
        self.policy = self.roster.update(type(made).from_json(replace(made, status=status).to_json())).policy

    def place(self, ticket=TICKET, previous=None):
        view = self.policy.choose(ticket)
        plan = self.policy.plan_prefill(ticket, view, previous and self.roster.members[previous].view)
        self.policy.open(ticket, view, plan)
        return view.id, plan.route


def test_a_busy_holder_is_pulled_from_if_that_is_quicker_than_waiting():
    for peer_tokens_per_s, expected in {100_000: ("idle", Route("busy")), 1000: ("busy", Route())}.items():
        cluster = Cluster()
        cluster.report("busy", device=250, status={"pending_tokens": 3000})
        cluster.report("idle", status={"tier_tokens_per_s": {"peer": peer_tokens_per_s}})
        assert cluster.place() == expected


def test_an_idle_holder_keeps_its_prefix_in_any_tier():
    for held in ({"device": 250}, {"below": {"host": 250}}, {"below": {"disk": 250}}):
        cluster = Cluster()
        cluster.report("other")
        cluster.report("holder", **held)
        assert cluster.place() == ("holder", Route())


def test_a_slow_disk_loses_to_a_busier_replicas_host_memory():
    cluster = Cluster()
    cluster.report("disk", below={"disk": 250}, status={"tier_tokens_per_s": {"disk": 1200}})
    cluster.report(
        "host", below={"host": 250}, status={"tier_tokens_per_s": {"host": 10**5}, "pending_tokens": 900}
    )
    assert cluster.place()[0] == "host"


def test_the_source_is_the_nearest_tier_of_a_replica_that_answers():
    cluster = Cluster()
    for name, held in {"disk": {"below": {"disk": 250}}, "host": {"below": {"host": 250}}}.items():
        cluster.report(name, status={"is_leaving": True}, **held)
    cluster.report("new")
    assert cluster.place() == cluster.place() == ("new", Route("host"))  # the second shares the prompt
    cluster.roster.suspend(cluster.roster.members["host"])
    assert cluster.place() == ("new", Route("disk"))
    assert cluster.place(replace(TICKET, block_hashes=HASHES[:4], num_tokens=64)) == ("new", Route())


def test_replicas_without_an_address_neither_give_nor_pull():
    for giver, taker in (("", "new"), ("old", "")):
        cluster = Cluster()
        cluster.report("old", device=250, status={"is_leaving": True}, address=giver)
        cluster.report("new", address=taker)
        assert cluster.place(previous="old") == ("new", Route())


def test_a_moved_stream_pulls_from_where_it_ran_and_a_handed_key_follows():
    cluster, keyed = Cluster(), Ticket("k", 5, [], context="chat")
    cluster.report("old", device=250, contexts=["chat"], status={"is_leaving": True})
    cluster.report("a")
    assert [each.view.id for each in cluster.roster.drained()] == ["old"]
    assert cluster.place(previous="old") == ("a", Route("old"))
    cluster.report("b")
    cluster.report("a", adopted=["chat"], status={"pending_tokens": 100})
    assert cluster.place(keyed) == ("a", Route())


def test_a_moved_stream_that_had_not_begun_is_supplied_like_a_new_one():
    cluster = Cluster()
    cluster.report("old", status={"is_leaving": True})
    cluster.report("holder", device=100, status={"is_leaving": True})
    cluster.report("p", status={"role": "prefill"}, least_prefill_tokens=256)
    cluster.report("new")
    assert cluster.place(previous="old") == ("new", Route("holder", "p"))


def test_a_prompt_that_is_still_being_computed_keeps_those_that_share_it():
    cluster = Cluster()
    for name in "abcd":
        cluster.report(name, status={"tier_tokens_per_s": {"peer": 20_000}})
    assert len({cluster.place() for _ in range(4)}) == 1


def test_a_prefill_replica_without_weights_fails_no_stream():
    cluster = Cluster()
    cluster.report("p", status={"role": "prefill", "state": "without_weights"})
    assert not cluster.roster.lacks_weights("")


def test_long_prompts_go_to_a_prefill_replica_that_is_not_swamped():
    cluster, prefill = Cluster(), {"role": "prefill"}
    cluster.report("decode")
    for name in "pq":
        cluster.report(name, status=prefill, least_prefill_tokens=256)
    assert [each.view.id for each in cluster.roster.ready()] == ["decode"]
    assert cluster.place(Ticket("short", 255, HASHES[1:16])) == ("decode", Route())
    assert cluster.place() == cluster.place() == ("decode", Route(prefill="p"))  # one prompt is computed once
    assert cluster.place(Ticket("other", 4000, HASHES[::-1])) == ("decode", Route(prefill="q"))
    for name in "pq":
        cluster.report(name, status=prefill | {"pending_tokens": 11_000})
    assert cluster.place() == ("decode", Route())


def test_what_is_cached_does_not_make_a_prompt_long():
    cluster = Cluster()
    cluster.report("decode", device=240)
    cluster.report("p", status={"role": "prefill"}, least_prefill_tokens=256)
    assert cluster.place() == ("decode", Route())


@given(device=st.integers(0, 250), host=st.integers(0, 250), disk=st.integers(0, 250))
def test_the_index_knows_each_tiers_depth_to_its_last_sampled_block(device, host, disk):
    index, view = PrefixIndex(), ReplicaView("a", 1, bit=1)
    index.update(view, HASHES[:device], [], True)
    known = {}
    for tier, depth in {"host": host, "disk": disk}.items():
        index.update_below(view, tier, sampled := list(filter(is_sampled, HASHES[:depth])), [], True)
        known[tier] = HASHES.index(sampled[-1]) + 1 if sampled else 0
    depth = index.depth(HASHES, 1)
    split = index.split_by_tier(HASHES, depth, 1)
    assert depth == max(device, *known.values()) == device + sum(split.values())
    assert split.get("host", 0) == max(known["host"] - device, 0)
    index.drop(view)
    assert len(index) == 0
