"""How many of a model's weights a step reads. With experts, that grows with its rows."""

from typing import NamedTuple


class Sparsity(NamedTuple):
    share: float = 0.0  # of the weights that one token reads, those in its chosen experts
    density: float = 1.0  # of a layer's experts, those that it chooses

    def weights_read(self, num_rows: float) -> float:
        """As a multiple of one token's, if the rows choose independently."""
        touched = 1 - (1 - self.density) ** num_rows
        return float(1 - self.share + self.share * touched / self.density)


DENSE = Sparsity()
