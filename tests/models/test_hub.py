"""Fetching from a mock Hub, whose file listing is broken unless a test mends it."""

import asyncio
import shutil
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, hf_hub_download, snapshot_download

from headrace.actors import downloads
from headrace.deploy.models import locate_models
from headrace.models.files import fetch_model, fetch_tokenizer, weight_files
from headrace.models.pooling import read_pooling
from headrace.protocol.errors import StartupError
from headrace.settings import load_settings
from tests.models.mock_hub import MODEL, REPO, TEXT

SHARDED = TEXT | {
    "model.safetensors.index.json": {"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}},
    "model-1.safetensors": "one",
    "model-2.safetensors": "two",
}
CROSS_ENCODER = {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "score"}}
UNREAD = {"pytorch_model.bin": "pickle", "onnx/config.json": {}, "train.py": "", "vocab.txt": "a"}


def names(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def assert_refused(message, model=REPO, **arguments):
    with pytest.raises(StartupError, match=message) as caught:
        fetch_model(model, **arguments)
    assert "\n" not in str(caught.value)


def fill_from_the_listing(hub, **patterns):
    hub.lists_files = True
    snapshot_download(REPO, **patterns)
    hub.requests.clear()


@pytest.mark.parametrize(("files", "is_mirror"), [(MODEL, True), (SHARDED, False)])
def test_a_model_is_fetched_by_name_and_then_needs_no_request(hub, files, is_mirror):
    hub.is_mirror = is_mirror
    commit = hub.commit(files | UNREAD)
    assert names(fetch_model(REPO, weights=False)) == set(TEXT)
    folder = fetch_model(REPO)
    assert (folder.name, names(folder)) == (commit, set(files))
    assert not any(request.startswith("/api") for request in hub.requests)
    hub.requests.clear()
    assert fetch_model(REPO) == fetch_model(REPO, revision=commit) == fetch_tokenizer(REPO) == folder
    assert not hub.requests


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer.json": {}},
        {"tokenizer_config.json": {}, "spiece.model": "pieces", "added_tokens.json": {}},
        {"special_tokens_map.json": {}, "vocab.json": {}, "merges.txt": "a b"},
    ],
)
def test_a_tokenizer_needs_no_model(hub, files):
    hub.commit(files)
    assert names(fetch_tokenizer(REPO)) == set(files)
    hub.requests.clear()
    assert names(fetch_tokenizer(REPO)) == set(files) and not hub.requests


@pytest.mark.parametrize(
    ("lacks", "unread"),
    [
        (("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"), ()),
        (("chat_template.jinja",), ()),
        ((), ("tekken.json",)),
    ],
)
def test_of_mistrals_two_layouts_only_transformers_weights_are_fetched(hub, lacks, unread):
    files = {name: content for name, content in SHARDED.items() if name not in lacks}
    files |= {"config.json": {"model_type": "mistral"}, "tekken.json": {}}
    native = {"params.json": {}, "consolidated.safetensors": "all", "consolidated.safetensors.index.json": {}}
    hub.commit(files | native)
    folder = fetch_model(REPO)
    assert names(folder) == set(files) - set(unread)
    (folder / "consolidated.safetensors").write_text("all")
    assert [file.name for file in weight_files(folder)] == ["model-1.safetensors", "model-2.safetensors"]


def test_mistrals_own_layout_alone_is_refused(hub):
    hub.commit({"params.json": {}, "consolidated.safetensors": "all", "tekken.json": {}})
    assert_refused("only in Mistral's own layout")
    assert "consolidated.safetensors" not in hub.requests


@pytest.mark.parametrize("own", [["model.safetensors"], ["model-1.safetensors", "model-2.safetensors"]])
def test_a_draft_head_in_a_file_of_its_own_is_fetched_and_read(hub, own):
    weights = {name: name for name in (*own, "mtp.safetensors")}
    hub.commit(TEXT | weights | {"model.safetensors.index.json": {"weight_map": weights}})
    assert {file.name for file in weight_files(fetch_model(REPO))} == set(weights)


def test_a_stale_index_and_further_templates(hub):
    files = MODEL | {"additional_chat_templates/tool_use.jinja": "{{ tools }}", "added_tokens.json": {}}
    hub.commit(SHARDED | files)
    assert names(fetch_model(REPO)) == {*files, "model.safetensors.index.json"}


def test_the_files_for_images_and_embeddings(hub):
    files = MODEL | {
        "config.json": {"vision_config": {}},
        "preprocessor_config.json": {},
        "processor_config.json": {},
        "sentence_bert_config.json": {"max_seq_length": 7},
        "modules.json": [{"path": ""}, {"path": "2_Pooling"}, {"path": "3_Dense"}, {"path": "4_Normalize"}],
        "config_sentence_transformers.json": {},
        "3_Dense/config.json": {},
        "3_Dense/model.safetensors": "weights",
        "2_Pooling/config.json": {"pooling_mode_cls_token": True},
    }
    hub.commit(files)
    folder = fetch_model(REPO)
    assert names(folder) == set(files)
    assert (read_pooling(folder).mode, read_pooling(folder).max_tokens) == ("cls", 7)


def test_code_is_fetched_with_its_imports_and_only_when_trusted(hub):
    auto_map = {"AutoModel": "own.Model", "AutoConfig": "acme/other--far.Config", "Pair": ["slow.Own", None]}
    code = {"own.py": "from .layers import A", "layers.py": "if 1:\n  from .own import B", "slow.py": ""}
    hub.commit(MODEL | UNREAD | code | {"config.json": {"auto_map": auto_map}})
    assert names(fetch_model(REPO)) == set(MODEL)
    assert names(fetch_model(REPO, code=True)) == {*MODEL, *code}
    assert {request for request in hub.requests if request.endswith(".py")} == set(code)


@pytest.mark.parametrize("revision", ["v1", "refs/pr/1", "commit"])
def test_a_revision(hub, revision):
    commit = hub.commit(SHARDED, revision)
    revision = commit if revision == "commit" else revision
    assert names(fetch_model(REPO, revision=revision)) == set(SHARDED)
    assert names(fetch_model(REPO)) == set(MODEL)
    hub.requests.clear()
    assert fetch_model(REPO, revision=revision).name == commit and not hub.requests


def test_a_branch_stays_at_its_cached_commit_until_it_is_downloaded_again(hub):
    old = fetch_model(REPO, weights=False)
    new = hub.commit(SHARDED)
    assert fetch_model(REPO) == old and names(old) == set(MODEL)
    hf_hub_download(REPO, "config.json")  # as `hf download REPO config.json` does
    assert fetch_model(REPO).name == new


@pytest.mark.parametrize(
    ("name", "failure"),
    [
        ("generation_config.json", 503),
        ("chat_template.jinja", None),
        ("tokenizer.json", 403),
        ("model-2.safetensors", 500),
    ],
)
def test_a_failed_request_is_not_taken_for_an_absent_file(hub, name, failure):
    hub.commit(SHARDED)
    hub.failures = {name: failure}
    assert_refused(f"has no {name} in the cache, and {hub.url} did not provide it")
    hub.failures = {"*": failure}
    assert_refused("did not provide it")
    hub.failures = {}
    assert names(fetch_model(REPO)) == set(SHARDED)


def test_a_cache_that_was_filled_from_the_listing_needs_no_request(hub):
    hub.commit(SHARDED | UNREAD)
    fill_from_the_listing(hub, allow_patterns=["*.json", "*.jinja", "model*.safetensors"])
    assert names(fetch_model(REPO)) >= set(SHARDED) and not hub.requests


def test_a_file_that_the_cached_listing_has_is_not_left_out(hub):
    fill_from_the_listing(hub, ignore_patterns=["generation_config.json"])
    hub.failures = {"*": 503}
    assert_refused("has no generation_config.json in the cache")
    hub.failures = {}
    assert names(fetch_model(REPO)) == set(MODEL)


@pytest.mark.parametrize("is_offline", [False, True])
def test_another_programs_cache_starts_without_the_hub_and_says_so(hub, monkeypatch, caplog, is_offline):
    for name in MODEL.keys() - {"chat_template.jinja"}:
        hf_hub_download(REPO, name)
    with monkeypatch.context() as outage:
        outage.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        outage.setattr(hub, "failures", {"*": 503})
        hub.requests.clear()
        assert "model.safetensors" in names(fetch_model(REPO))
    assert len(hub.requests) == (0 if is_offline else 1)
    assert "chat_template.jinja" in caplog.text
    assert names(fetch_model(REPO)) == set(MODEL)


def test_a_side_file_is_fetched_for_weights_that_another_program_cached(hub):
    hub.commit(MODEL | {"hf_quant_config.json": {"quantization": {"quant_algo": "FP8"}}})
    for name in MODEL:
        hf_hub_download(REPO, name)
    assert "hf_quant_config.json" in names(fetch_model(REPO))


def test_what_the_hub_will_not_give(hub, monkeypatch):
    assert_refused("'acme/nothing' is not a folder, .* Repository Not Found", "acme/nothing")
    assert_refused("'./no/such/folder' is not a folder", "./no/such/folder")
    assert_refused("has no branch, tag or commit 'v9'", revision="v9")
    assert_refused(f"has no branch, tag or commit '{'0' * 40}'", revision="0" * 40)
    hub.is_gated = True
    assert_refused("is gated: accept its terms")
    hub.is_gated, hub.is_mirror = False, True
    assert_refused("at revision 'v9' is not a folder, .* no config.json", revision="v9")
    hub.failures = {"*": 503}
    assert_refused("is not a folder, .*503")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_refused("is not a folder, and HF_HUB_OFFLINE forbids a download")


@pytest.fixture
def waits(hub, monkeypatch):
    """The seconds between attempts. The Hub is mended during the second wait."""

    def sleep(seconds):
        waits.append(seconds)
        if len(waits) == 2:
            hub.failures = {}

    waits = []
    monkeypatch.setattr("headrace.models.retrying.time", SimpleNamespace(sleep=sleep))
    return waits


@pytest.mark.parametrize("failures", [{"*": 503}, {"*": 429}, {"*": None}, {"tokenizer.json": 500}])
@pytest.mark.parametrize("who", ["command", "gateway", "replica", "embedder"])
def test_a_passing_failure_is_waited_out(hub, waits, who, failures):
    hub.failures, settings = failures, load_settings(model=REPO, embedding_model=REPO)
    if who == "command":
        locate_models(settings, print)
    else:
        asyncio.run(getattr(downloads, f"download_for_{who}")(settings))
    hub.requests.clear()
    assert waits == [1, 2] and fetch_model(REPO, weights=who != "gateway") and not hub.requests


@pytest.mark.parametrize(
    ("failures", "given"),
    [
        ({}, {"model": "acme/nothing"}),
        ({}, {"model": "./no/such/folder"}),
        ({}, {"revision": "v9"}),
        ({}, {"tokenizer": "acme/nothing"}),
        ({}, {"draft_model": "acme/nothing"}),
        ({"model.safetensors": 403}, {}),
    ],
)
def test_a_lasting_failure_is_not(hub, waits, failures, given):
    hub.failures = failures
    with pytest.raises(StartupError):
        asyncio.run(downloads.download_for_replica(load_settings(**{"model": REPO} | given)))
    assert waits == []


def test_a_cached_commit_that_the_hub_has_lost(hub):
    del hub.commits[fetch_model(REPO, weights=False).name]
    assert_refused(f"no longer has. Run `hf download {REPO} config.json")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (MODEL | {"config.json": {"quantization_config": {"quant_method": "hqq"}}}, "quantized with hqq"),
        ({"adapter_config.json": {}, "model.safetensors": "weights"}, "is a LoRA adapter"),
        (MODEL | {"modules.json": [{"path": "1_LSTM"}]}, "has a LSTM module in 1_LSTM"),
        (MODEL | {"modules.json": [{"path": "../1_Pooling"}]}, "leads out of its folder"),
        (MODEL | {"config.json": CROSS_ENCODER}, "is a reranker: use it as --rerank-model"),
        (MODEL | {"tokenizer.json": "{"}, "is not a valid tokenizer"),
    ],
)
def test_a_refusal_comes_before_the_weights(hub, files, message):
    hub.commit(files)
    with pytest.raises(StartupError, match=message):
        locate_models(load_settings(model=REPO, embedding_model=REPO), print)
    assert "model.safetensors" not in hub.requests


@pytest.mark.parametrize("who", ["gateway", "reranker"])
def test_a_node_refuses_the_wrong_kind_before_the_weights(hub, who):
    with pytest.raises(StartupError, match=f"--rerank-model {REPO} generates text: use it as --model"):
        asyncio.run(getattr(downloads, f"download_for_{who}")(load_settings(model=REPO, rerank_model=REPO)))
    assert "model.safetensors" not in hub.requests


def test_weights_of_another_format(hub):
    hub.commit(TEXT | UNREAD)
    assert_refused("has no model.safetensors; Headrace reads safetensors weights only")


def test_the_revision_is_the_served_models_and_reaches_the_nodes_as_a_commit(hub, tmp_path, monkeypatch):
    commit = hub.commit(SHARDED, "v1")
    monkeypatch.setenv("HEADRACE_REVISION", "v1")
    embedded = locate_models(load_settings(model=REPO, tokenizer=REPO, draft_model=REPO), print)
    assert embedded.model.endswith(commit) and embedded.tokenizer is None
    assert embedded.draft_model.endswith(hub.refs["main"])
    shutil.rmtree(tmp_path / "cache")
    hub.requests.clear()
    on_nodes = locate_models(load_settings(model=REPO, address="auto"), print)
    assert (on_nodes.model, on_nodes.revision) == (REPO, commit)
    assert not any("safetensors" in request for request in hub.requests)
