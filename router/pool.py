"""One model's replicas, as masks of those with room and rankings by load."""

from headrace.protocol.cluster import Ticket
from headrace.router.ranking import Ranking
from headrace.router.view import MAX_POISON_SCORE, ReplicaView

STREAM_COST = 512  # the load of an open stream, in prompt tokens


class Pool:
    def __init__(self) -> None:
        self.active = 0  # the mask of the replicas that take streams
        self.by_backlog = Ranking()  # tokens waiting for prefill
        self.by_load = Ranking()  # the backlog, plus STREAM_COST for each open stream
        self.by_keys = Ranking()  # contexts that have their home there
        self.by_placed = Ranking()  # uncached tokens ever sent there
        self._views: dict[int, ReplicaView] = {}  # by the position of its bit
        self._known = 0
        self._with_room = 0
        self._with_bulk_room = 0
        self._poison_scores: dict[ReplicaView, int] = {}  # what `_refusing_score` was computed from
        self._refusing_score = [0] * (
            MAX_POISON_SCORE + 1
        )  # by a ticket's score, the replicas it cannot join
        self._limited_requests: dict[ReplicaView, str] = {}  # what `_at_limit` was computed from
        self._at_limit: dict[str, int] = {}  # by request, the replicas that take no more of its streams

    def enroll(self, view: ReplicaView) -> None:
        """Gives a replica the lowest free bit, so that masks stay short as replicas come and go."""
        if not view.bit and not view.is_dropped:
            view.bit = ~self._known & (self._known + 1)
            self._known |= view.bit
            self._views[view.bit.bit_length()] = view
            self.refresh(view)

    def drop(self, view: ReplicaView) -> None:
        """Frees a replica's bit. Where it stays set, `active` hides it until its next owner sets it anew."""
        if view.bit:
            self._set_poison_score(view, 0)
            self._set_limited_request(view, "")
            self.active &= ~view.bit
            self._known ^= view.bit
            del self._views[view.bit.bit_length()]
        view.bit, view.is_dropped = 0, True

    def refresh(self, view: ReplicaView) -> None:
        """Updates the masks and rankings. Call it after any change to the view."""
        if not (bit := view.bit):
            return
        self.by_backlog.set(bit, view.pending_tokens)
        self.by_load.set(bit, view.pending_tokens + STREAM_COST * view.num_open)
        self.by_keys.set(bit, view.num_keys)
        self.by_placed.set(bit, view.placed_tokens)
        self._with_room = assign(self._with_room, bit, view.num_open < view.capacity)
        self._with_bulk_room = assign(self._with_bulk_room, bit, view.has_bulk_room)
        if view.poison_score != self._poison_scores.get(view, 0):
            self._set_poison_score(view, view.poison_score)
        if (request_id := view.request_at_limit()) != self._limited_requests.get(view, ""):
            self._set_limited_request(view, request_id)

    def with_room(self, is_bulk: bool, poison_score: int = 0) -> int:
        if poison_score > MAX_POISON_SCORE:
            return 0
        room = self._with_bulk_room if is_bulk else self._with_room
        return self.active & room & ~self._refusing_score[poison_score]

    def with_room_for(self, ticket: Ticket) -> int:
        """The mask of the active replicas whose `has_room(ticket)` is true."""
        return self.with_room(ticket.is_bulk, ticket.poison_score) & ~self._at_limit.get(ticket.request_id, 0)

    def first(self, mask: int) -> ReplicaView:
        """The replica with the mask's lowest bit."""
        return self._views[(mask & -mask).bit_length()]

    def lowest(self, ranking: Ranking, mask: int) -> ReplicaView:
        """The lowest-ranked replica of a non-empty mask.

        A tie goes to the one that has had the least work.
        """
        return self.first(self.by_placed.lowest(ranking.lowest(mask)))

    def _set_poison_score(self, view: ReplicaView, poison_score: int) -> None:
        self._poison_scores.pop(view, None)
        if poison_score:
            self._poison_scores[view] = poison_score
        for added, mask in enumerate(self._refusing_score):
            self._refusing_score[added] = assign(mask, view.bit, poison_score + added > MAX_POISON_SCORE)

    def _set_limited_request(self, view: ReplicaView, request_id: str) -> None:
        previous = self._limited_requests.pop(view, "")
        if previous and (others := self._at_limit.pop(previous) ^ view.bit):
            self._at_limit[previous] = others
        if request_id:
            self._limited_requests[view] = request_id
            self._at_limit[request_id] = self._at_limit.get(request_id, 0) | view.bit


def assign(mask: int, bit: int, is_member: bool) -> int:
    """Returns the mask with `bit` set or cleared."""
    return mask if bool(mask & bit) == is_member else mask ^ bit
