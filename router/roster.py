"""The replicas that the router knows of, from their reports."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from headrace.protocol.blocks import HASH_VERSION
from headrace.protocol.cluster import ModelInfo, ReplicaStatus, Report
from headrace.router.policy import Policy
from headrace.router.view import ReplicaView
from headrace.router.waiting import Entry

_SUSPENSION_S = 0.2  # a replica whose watch failed gets no streams until a report comes after this long
_DOUBTFUL_S = 1.5  # a replica that has been silent for this long gets no more streams
_DRAIN_S = 10.0  # streams have this long to finish on a replica that is leaving, and then move
_FORGET_S = 600.0  # a replica is forgotten when it has been silent for this long beyond the timeout
_USUAL_MAX_NUM_SEQS = 64


@dataclass(slots=True, eq=False)
class Member:
    """A replica, as the router knows it."""

    view: ReplicaView
    policy: Policy  # of the replicas with its weights
    status: ReplicaStatus
    model: ModelInfo
    tally: dict[str, float] = field(default_factory=dict)
    entries: dict[str, Entry] = field(default_factory=dict)  # the streams placed on it, oldest first
    next_report: int = 0
    is_stale: bool = False  # a report was lost, and no whole one has come since
    silent_s: float = 0.0
    leaving_s: float = 0.0
    suspended_until: float = 0.0


class Roster:
    """Tracks which replicas are ready. Time passes only in `age`, so a Redis outage times none out."""

    def __init__(
        self, timeout_s: float, is_serving: Callable[[str], bool], make_policy: Callable[[], Policy] = Policy
    ) -> None:
        self.members: dict[str, Member] = {}
        self.policies: dict[str, Policy] = {}  # by fingerprint
        self.fingerprints: dict[str, str] = {}  # what each fingerprint or alias stands for
        self.num_slots: Counter[str] = Counter()  # by model, of the replicas that are ready
        self._ready: dict[Policy, dict[str, int]] = {}  # each ready replica's slots, by its id
        self._num_ready: Counter[str] = Counter()  # by model
        self._models: dict[str, ModelInfo] = {}
        self._max_num_seqs: dict[str, int] = {}  # by model, from its latest report
        self._timeout_s, self._is_serving, self._make_policy = timeout_s, is_serving, make_policy

    def models(self) -> dict[str, ModelInfo]:
        """Each model's facts by its key, from the newest replica that is up, or the last one that was."""
        self._models |= {each.status.model: each.model for each in (*self.resting(), *self.ready())}
        return self._models

    def forget(self, model: str) -> None:
        """Forgets a model that was removed, so that another can take its name."""
        for member in [each for each in self.members.values() if each.status.model == model]:
            member.silent_s = max(member.silent_s, self._timeout_s)
            self._classify(member)
        self._models.pop(model, None)

    def max_num_seqs(self, model: str) -> float:
        """The mean slots of the model's ready replicas. While none is ready, those of the latest report."""
        count = self._num_ready[model]
        return self.num_slots[model] / count if count else self._max_num_seqs.get(model, _USUAL_MAX_NUM_SEQS)

    def update(self, report: Report) -> Member:
        status, is_whole = report.status, report.contexts is not None
        member = self.members.get(status.id) or self._enroll(report)
        member.status, member.silent_s = status, 0.0
        self._max_num_seqs[status.model] = status.max_num_seqs
        if member.suspended_until and time.monotonic() >= member.suspended_until:
            member.suspended_until = 0.0
        member.is_stale = not is_whole and (member.is_stale or report.number != member.next_report)
        member.next_report, member.tally = report.number + 1, report.tally or member.tally

        def hashes(in_hex: list[str]) -> list[bytes]:
            return list(map(bytes.fromhex, in_hex)) if report.hash_version == HASH_VERSION else []

        member.policy.update(
            member.view,
            capacity=status.max_num_seqs + status.draining,
            pending_tokens=status.pending_tokens,
            tokens_per_s=status.prompt_tokens_per_s,
            stored=hashes(report.stored),
            evicted=hashes(report.evicted),
            is_whole=is_whole,
        )
        for tier, stored in report.stored_below.items():
            evicted = report.evicted_below.get(tier, [])
            member.policy.update_below(member.view, tier, hashes(stored), hashes(evicted), is_whole)
        member.policy.sources.set_rates(member.view, status.tier_tokens_per_s)
        member.policy.rehome(report.adopted, member.view)
        member.policy.adapters.update(member.view, status.adapters)
        member.policy.remember(report.contexts or (), member.view)
        self._classify(member)
        return member

    def suspend(self, member: Member) -> None:
        """Gives a replica no streams until it has sent a new report."""
        member.suspended_until = time.monotonic() + _SUSPENSION_S
        self._classify(member)

    def age(self, seconds: float) -> None:
        for replica_id, member in list(self.members.items()):
            member.silent_s += seconds
            member.leaving_s = 0.0 if self._is_serving(replica_id) else member.leaving_s + seconds
            self._classify(member)
            if member.silent_s > _FORGET_S + self._timeout_s:
                member.policy.drop(member.view)
                del self.members[replica_id]

    def hung(self) -> list[Member]:
        """The replicas that have been silent for most of the timeout.

        The rest is for moving their streams.
        """
        return [each for each in self.members.values() if each.silent_s >= 0.8 * self._timeout_s]

    def drained(self) -> list[Member]:
        return [
            each for each in self.members.values() if each.leaving_s >= _DRAIN_S or each.status.is_leaving
        ]

    def serves(self, fingerprint: str) -> bool:
        name = self.fingerprints.get(fingerprint)
        return name is not None and bool(self._ready[self.policies[name]])

    def ready(self) -> list[Member]:
        for member in self.members.values():
            was_ready = member.view.id in self._ready[member.policy]
            if was_ready != self._is_ready(member):  # Serve has added or removed it
                self._classify(member)
        return [each for name, each in self.members.items() if name in self._ready[each.policy]]

    def resting(self) -> list[Member]:
        """The replicas that are up but take no streams, such as those that are asleep."""
        return [
            each for each in self.members.values() if each.status.state != "serving" and self._is_up(each)
        ]

    def prefilling(self) -> list[Member]:
        return [each for each in self.members.values() if self._is_prefilling(each)]

    def lacks_weights(self, model: str) -> bool:
        """Whether the model has replicas, and none of them can get its present weights."""
        resting = (each.status for each in self.resting())
        states = {each.state for each in resting if each.model == model and each.role == "decode"}
        return states == {"without_weights"} and not self.num_slots[model]

    def _enroll(self, report: Report) -> Member:
        status, model = report.status, report.model
        policy = self.policies.get(model.fingerprint) or self._make_policy()
        self.policies[model.fingerprint] = policy
        self.fingerprints |= dict.fromkeys((model.fingerprint, *model.aliases), model.fingerprint)
        self._ready.setdefault(policy, {})
        view = ReplicaView(status.id, status.max_num_seqs)
        view.address, view.least_prefill_tokens = report.address, report.least_prefill_tokens
        self.members[status.id] = Member(view, policy, status, model)
        return self.members[status.id]

    def _is_ready(self, member: Member) -> bool:
        return member.status.role == "decode" and member.status.state == "serving" and self._is_up(member)

    def _is_prefilling(self, member: Member) -> bool:
        return member.status.role == "prefill" and member.status.state == "serving" and self._is_up(member)

    def _is_up(self, member: Member) -> bool:
        is_heard = member.silent_s < self._timeout_s / 2 and not member.suspended_until
        # The router has no handle to prefill replicas, so Serve does not tell it of them.
        is_serving = member.status.role == "prefill" or self._is_serving(member.view.id)
        return is_heard and is_serving and not member.status.is_leaving

    def _classify(self, member: Member) -> None:
        """Brings the slot counts and the policy in line with a replica's state."""
        ready, view, model = self._ready[member.policy], member.view, member.status.model
        if view.id in ready:
            self.num_slots[model] -= ready.pop(view.id)
            self._num_ready[model] -= 1
        if self._is_ready(member):
            ready[view.id] = member.status.max_num_seqs
            self.num_slots[model] += ready[view.id]
            self._num_ready[model] += 1
        serves_blocks = bool(view.address) and member.silent_s < _DOUBTFUL_S and not member.suspended_until
        member.policy.sources.set_roles(view, serves_blocks, serves_blocks and self._is_prefilling(member))
        if view.id in ready and member.silent_s < _DOUBTFUL_S:
            member.policy.add(view)
        else:
            member.policy.remove(view)
