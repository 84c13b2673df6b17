import asyncio

import numpy as np
import pytest

from headrace.replica.embedder import Embedder

pytestmark = pytest.mark.anyio


async def test_callers_share_batches_and_a_large_one_holds_up_no_other():
    batches = []

    def embed(inputs):
        batches.append([ids[0] for ids in inputs])
        return np.array([[ids[0], len(ids)] for ids in inputs], np.float32)

    embedder = Embedder(embed)
    large = [[1] * (200 - i) for i in range(100)]
    results = await asyncio.gather(embedder.embed(large), embedder.embed([[2]]), embedder.embed([[3, 3]]))
    assert results[0][:, 1].tolist() == [200 - i for i in range(100)]
    assert [each.tolist() for each in results[1:]] == [[[2, 1]], [[3, 2]]]
    assert set(batches[0]) == {1, 2, 3} and 1 < len(batches) < 20


async def test_a_failed_batch_fails_its_callers_and_not_the_next():
    embedder = Embedder(lambda inputs: np.array([[1 / inputs[0][0]]], np.float32))
    with pytest.raises(ZeroDivisionError):
        await embedder.embed([[0]])
    assert (await embedder.embed([[2]])).tolist() == [[0.5]]
