"""The prefixes that lead to a block which every group has.

The router takes a block to imply all before it, but windows and snapshots cover only parts of a sequence.
So it is told of these prefixes, and one is withdrawn when the last place to resume in it has been evicted.
"""

from bisect import bisect_left

from headrace.engine.block_pool import Changes


class PrefixTree:
    def __init__(self) -> None:
        self._parents: dict[bytes, bytes | None] = {}
        self._num_children: dict[bytes, int] = {}
        self._ends: set[bytes] = set()
        self._changes = Changes()

    def hashes(self) -> list[bytes]:
        return list(self._parents)

    def take_changes(self) -> dict[bytes, bool]:
        return self._changes.take()

    def depth(self, hashes: list[bytes]) -> int:
        return bisect_left(hashes, True, key=lambda block_hash: block_hash not in self._parents)

    def add(self, hashes: list[bytes], last: int) -> None:
        """The prefix that ends with `hashes[last]`."""
        self._ends.add(hashes[last])
        first = last + 1
        while first and hashes[first - 1] not in self._parents:
            first -= 1
        for index in range(first, last + 1):
            parent = self._parents[hashes[index]] = hashes[index - 1] if index else None
            self._num_children[hashes[index]] = 0
            self._changes.note(hashes[index], stored=True)
            if parent is not None:
                self._num_children[parent] += 1

    def remove(self, end: bytes) -> None:
        """The prefix that ends so, as far as no other shares it."""
        if end not in self._ends:
            return
        self._ends.remove(end)
        node: bytes | None = end
        while node is not None and node not in self._ends and not self._num_children[node]:
            del self._num_children[node]
            self._changes.note(node, stored=False)
            if (node := self._parents.pop(node)) is not None:
                self._num_children[node] -= 1
