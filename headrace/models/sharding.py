"""One rank's share of a model: some of its heads, and a part of the width of each MLP and expert."""

from typing import NamedTuple

from headrace.protocol.errors import StartupError


class Shard(NamedTuple):
    rank: int = 0
    num_ranks: int = 1

    def divide(self, count: int, field: str) -> range:
        """This rank's among the `count` heads or rows that the config's `field` states."""
        if count % self.num_ranks:
            raise StartupError(
                f"--tensor-parallel {self.num_ranks} does not divide the model's {field} of {count}."
            )
        share = count // self.num_ranks
        return range(self.rank * share, (self.rank + 1) * share)

    def divide_kv_heads(self, count: int) -> range:
        """Where there are fewer heads than ranks, several ranks hold the same one."""
        if self.num_ranks % count:
            return self.divide(count, "num_key_value_heads")
        head = self.rank * count // self.num_ranks
        return range(head, head + 1)


WHOLE = Shard()


def span(share: range, size: int = 1, start: int = 0) -> slice:
    """The rows of a share of heads with `size` rows each, in a section that begins at `start`."""
    return slice(start + share.start * size, start + share.stop * size)
