"""One model's replicas, as masks of those with room and rankings by load."""

from headrace.protocol.cluster import Ticket
from headrace.router.ranking import Ranking
from headrace.router.view import MOST_SUSPICION, ReplicaView

STREAM_COST = 512  # the load of an open stream, in prompt tokens


class Pool:
    def __init__(self) -> None:
        self.active = 0  # those that take streams
        self.by_backlog = Ranking()  # tokens waiting for prefill
        self.by_load = Ranking()  # the same, and the open streams
        self.by_keys = Ranking()
        self.by_placed = Ranking()
        self._views: dict[int, ReplicaView] = {}  # by the position of its bit
        self._known = 0
        self._with_room = 0
        self._with_bulk_room = 0
        self._suspicions: dict[ReplicaView, int] = {}  # as `_too_suspect` has them
        self._too_suspect = [0] * (MOST_SUSPICION + 1)  # by a ticket's suspicion, those that refuse it
        self._limited_requests: dict[ReplicaView, str] = {}  # as `_at_limit` has them
        self._at_limit: dict[str, int] = {}  # by request, those that take no more of its streams

    def enroll(self, view: ReplicaView) -> None:
        """Gives it the lowest free bit, so that masks stay short as replicas come and go."""
        if not view.bit and not view.is_dropped:
            view.bit = ~self._known & (self._known + 1)
            self._known |= view.bit
            self._views[view.bit.bit_length()] = view
            self.refresh(view)

    def drop(self, view: ReplicaView) -> None:
        """Its other masks and its rankings count only with `active`, and the bit's next owner sets them."""
        if view.bit:
            self._set_suspicion(view, 0)
            self._set_limited_request(view, "")
            self.active &= ~view.bit
            self._known ^= view.bit
            del self._views[view.bit.bit_length()]
        view.bit, view.is_dropped = 0, True

    def refresh(self, view: ReplicaView) -> None:
        """After any change to the view."""
        if not (bit := view.bit):
            return
        self.by_backlog.set(bit, view.pending_tokens)
        self.by_load.set(bit, view.pending_tokens + STREAM_COST * view.num_open)
        self.by_keys.set(bit, view.num_keys)
        self.by_placed.set(bit, view.placed_tokens)
        self._with_room = assign(self._with_room, bit, view.num_open < view.capacity)
        self._with_bulk_room = assign(self._with_bulk_room, bit, view.has_bulk_room)
        if view.suspicion != self._suspicions.get(view, 0):
            self._set_suspicion(view, view.suspicion)
        if (request_id := view.request_at_limit()) != self._limited_requests.get(view, ""):
            self._set_limited_request(view, request_id)

    def with_room(self, is_bulk: bool, suspicion: int = 0) -> int:
        if suspicion > MOST_SUSPICION:
            return 0
        room = self._with_bulk_room if is_bulk else self._with_room
        return self.active & room & ~self._too_suspect[suspicion]

    def with_room_for(self, ticket: Ticket) -> int:
        """The active ones whose `has_room` is true."""
        return self.with_room(ticket.is_bulk, ticket.suspicion) & ~self._at_limit.get(ticket.request_id, 0)

    def first(self, mask: int) -> ReplicaView:
        return self._views[(mask & -mask).bit_length()]

    def lowest(self, ranking: Ranking, mask: int) -> ReplicaView:
        """Of a mask that is not empty. A tie goes to the one that has been given the least work."""
        return self.first(self.by_placed.lowest(ranking.lowest(mask)))

    def _set_suspicion(self, view: ReplicaView, suspicion: int) -> None:
        self._suspicions.pop(view, None)
        if suspicion:
            self._suspicions[view] = suspicion
        for added, mask in enumerate(self._too_suspect):
            self._too_suspect[added] = assign(mask, view.bit, suspicion + added > MOST_SUSPICION)

    def _set_limited_request(self, view: ReplicaView, request_id: str) -> None:
        previous = self._limited_requests.pop(view, "")
        if previous and (others := self._at_limit.pop(previous) ^ view.bit):
            self._at_limit[previous] = others
        if request_id:
            self._limited_requests[view] = request_id
            self._at_limit[request_id] = self._at_limit.get(request_id, 0) | view.bit


def assign(mask: int, bit: int, is_member: bool) -> int:
    return mask if bool(mask & bit) == is_member else mask ^ bit
