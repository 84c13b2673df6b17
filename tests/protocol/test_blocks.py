from hypothesis import given
from hypothesis import strategies as st

from headrace.protocol.blocks import BLOCK_SIZE, hash_blocks, root_hash
from headrace.protocol.spec import PromptImage

ROOT = root_hash("model")
token_lists = st.binary(min_size=BLOCK_SIZE, max_size=5 * BLOCK_SIZE).map(list)


def test_the_hash_is_the_same_in_every_process_and_release():
    assert [value.hex() for value in hash_blocks(ROOT, [*range(31), 2**32 - 1, 7])] == [
        "44a1681d5785622b7fc3acfcf1038724",
        "bc484060c0a8967dfb9897ea6f96ff34",
    ]


def test_a_partial_block_has_no_hash():
    assert hash_blocks(ROOT, []) == hash_blocks(ROOT, [1] * (BLOCK_SIZE - 1)) == []


def test_the_model_and_the_salt_reach_every_block():
    roots = [root_hash(*pair) for pair in [("ab", ""), ("a", "b"), ("", "ab"), ("ab", "\ud800")]]
    assert len({value for root in roots for value in hash_blocks(root, [0] * 2 * BLOCK_SIZE)}) == 8


@given(token_lists, st.data())
def test_a_token_changes_its_own_block_and_all_later_ones(token_ids, data):
    position = data.draw(st.integers(0, len(token_ids) - 1))
    changed = list(token_ids)
    changed[position] += 2**16
    same = [a == b for a, b in zip(hash_blocks(ROOT, token_ids), hash_blocks(ROOT, changed), strict=True)]
    assert same == [index < position // BLOCK_SIZE for index in range(len(token_ids) // BLOCK_SIZE)]


def test_an_image_changes_the_block_that_it_starts_in_and_all_later_ones():
    red, blue = (
        hash_blocks(ROOT, [7] * 64, [PromptImage("", name, 0, 0, 31, 40)]) for name in ("red", "blue")
    )
    assert [a == b for a, b in zip(red, blue, strict=True)] == [True, False, False, False]
    assert hash_blocks(red[0], [7] * 64, [PromptImage("", "red", 0, 0, 31, 40)], first=16) == red[1:]


@given(token_lists)
def test_a_chain_can_be_continued(token_ids):
    first, *rest = hash_blocks(ROOT, token_ids)
    assert hash_blocks(first, token_ids[BLOCK_SIZE:]) == rest
