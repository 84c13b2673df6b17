"""Mistral's tekken.json, against the ids that Mistral's own tool gave (see tekken/record.py)."""

import json
import random
import shutil
from functools import cache
from pathlib import Path

import pytest
from llguidance import LLMatcher

from headrace.protocol.errors import InvalidRequestError, StartupError
from headrace.text.grammars import Grammars
from headrace.text.loading import load_text
from headrace.text.tokenizer import Tokenizer
from tests.text.families import Family, parsed
from tests.text.tekken.record import HERE, TEXTS, TYPED, VERSIONS, chats_of, ids_by_mistral, save_tekken

RECORDED = json.loads((HERE / "ids.json").read_text())
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda version: save(tmp_path_factory.mktemp(version), version).parent)


def save(folder, version):
    return save_tekken(folder, version, RECORDED["control_tokens"])


def our_ids(folder, version):
    text = load_text(folder)
    chats = {name: text.template.encode(**request) for name, request in chats_of(version).items()}
    return {each: text.tokenizer.encode(each) for each in TEXTS} | chats


@pytest.mark.parametrize("version", VERSIONS)
def test_texts_and_chats_get_mistrals_ids(folder_of, version):
    ours, spell = our_ids(folder_of(version), version), Tokenizer(folder_of(version)).decode
    for name, ids in RECORDED[version].items():
        assert (spell(ours[name], False), ours[name]) == (spell(ids, False), ids), name


def test_special_tokens_and_bytes(folder_of):
    text = load_text(folder_of("v3"))
    tokenizer = text.tokenizer
    assert (tokenizer.special_ids, tokenizer.bos_id, text.end_token_ids) == (set(range(40)), 1, [2])
    assert tokenizer.encode(TYPED, add_special_tokens=False)[:2] == [2, 3]  # a raw prompt's are parsed
    assert [tokenizer.token_bytes(40 + byte) for byte in range(256)] == [bytes([byte]) for byte in range(256)]
    assert tokenizer.decode_batch(tokenizer.encode_batch(TEXTS)) == TEXTS
    assert Tokenizer(folder_of("v3") / "tekken.json").encode_batch(TEXTS) == tokenizer.encode_batch(TEXTS)


def test_a_grammar_takes_text_and_no_control_token_that_spells_it(folder_of):
    tokenizer = Tokenizer(folder_of("v13"))
    matcher = Grammars(tokenizer, [2]).matcher(LLMatcher.grammar_from_regex(r"\[INST\] the 日"))
    assert not matcher.validate_tokens([tokenizer.token_to_id("[INST]")])
    halves = tokenizer.encode_batch(["[IN", "ST] the 日"], add_special_tokens=False)
    assert matcher.consume_tokens(halves[0] + halves[1]) and matcher.is_accepting()


@pytest.mark.parametrize(
    ("version", "reply", "reasoning"),
    [
        ("v3", '[TOOL_CALLS][{"name": "ship", "arguments": {}, "id": "a1b2c3d4e"}]', None),
        ("v7", '[TOOL_CALLS][{"name": "ship", "arguments": {}}]', None),
        ("v11", "[TOOL_CALLS]ship[CALL_ID]a1b2c3d4e[ARGS]{}", None),
        ("v13", "[THINK]Hm.[/THINK][TOOL_CALLS]ship[ARGS]{}", "Hm."),
    ],
)
def test_calls_are_read_in_the_versions_format(folder_of, version, reply, reasoning):
    family = Family(folder_of(version))
    result = family.answer(reply)
    assert (parsed(result), result.reasoning or None) == ([("ship", {})], reasoning)
    formats = {"v11": "mistral_with_ids", "v13": "mistral"}
    assert family.template.call_format.name == formats.get(version, "mistral_list")


def test_an_effort_that_the_model_lacks_is_refused(folder_of):
    with pytest.raises(InvalidRequestError, match="reasoning_effort must be one of none, high"):
        load_text(folder_of("v15")).template.render(HELLO, reasoning_effort="low")


def test_the_other_files_of_a_checkpoint_come_first(make_folder):
    folder = make_folder()
    plain = Tokenizer(folder).encode("the")
    save(folder, "v7")
    assert Tokenizer(folder).encode("the") == plain
    assert load_text(folder).template.render(HELLO) == "<s>[INST]Hello[/INST]"
    (folder / "chat_template.jinja").write_text("own")
    assert load_text(folder).template.render(HELLO) == "own"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"default_vocab_size": 5000}, "810 distinct tokens, and its default_vocab_size is 5000"),
        ({"pattern": "("}, "not a valid tokenizer"),
        ({"version": "v99"}, "chat format 'v99'.*--chat-template"),
        (None, "it lacks 'config'"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, change, message):
    content = json.loads(save(tmp_path, "v3").read_text())
    (tmp_path / "tekken.json").write_text(
        json.dumps(content | {"config": content["config"] | change} if change else {})
    )
    with pytest.raises(StartupError, match=message):
        load_text(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tekken_240718.json", "tekken_240911.json"])
def test_mistrals_whole_files(tmp_path, name):
    package = pytest.importorskip("mistral_common")
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    file = shutil.copy(Path(package.__file__).parent / "data" / name, tmp_path / "tekken.json")
    assert our_ids(tmp_path, "v3") == ids_by_mistral(file, "v3")
    ours, theirs, generator = Tokenizer(tmp_path), Tekkenizer.from_file(file), random.Random(0)
    ordinary = range(theirs.num_special_tokens, theirs.n_words)
    assert list(map(ours.token_bytes, ordinary)) == list(map(theirs.id_to_byte_piece, ordinary))
    texts = [theirs.decode(generator.choices(ordinary, k=50)) for _ in range(2000)]
    characters = [*map(chr, range(0x300)), *"   \n\naA'\u180e\u2028\u3000\ufeff"]
    texts += ["".join(generator.choices(characters, k=100)) for _ in range(2000)]
    assert ours.encode_batch(texts) == [theirs.encode(text, bos=True, eos=False) for text in texts]
