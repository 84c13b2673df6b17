import pytest

from headrace.protocol.errors import StartupError
from headrace.settings import load_settings

CONFIG = "served-model-name: café\nport: 1\nreplicas: 2\nthreads: 3\napi_key: 1234\nhost:\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_win_over_variables_and_those_over_the_file(tmp_path, monkeypatch, encoding):
    (tmp_path / "c.yaml").write_text(CONFIG, encoding, newline="\r\n")
    monkeypatch.setenv("HEADRACE_PORT", "2")
    monkeypatch.setenv("HEADRACE_REPLICAS", "5")
    monkeypatch.setenv("HEADRACE_OVERRIDE_GENERATION_CONFIG", '{"top_k": 4}')
    settings = load_settings(tmp_path / "c.yaml", port="3", threads=None)
    assert (settings.port, settings.replicas, settings.threads, settings.host) == (3, 5, 3, "127.0.0.1")
    assert (settings.model_name, settings.api_key.get_secret_value()) == ("café", "1234")
    assert settings.override_generation_config.top_k == 4


def test_overrides_of_the_models_config_come_from_a_file_a_variable_or_an_argument(tmp_path, monkeypatch):
    (file := tmp_path / "c.yaml").write_text("hf-overrides: {head_dim: 8}\nrope-scaling: {type: yarn}")
    assert load_settings(file).hf_overrides == {"head_dim": 8, "rope_scaling": {"type": "yarn"}}
    monkeypatch.setenv("HEADRACE_HF_OVERRIDES", '{"vocab_size": 9}')
    assert load_settings(file).hf_overrides == {"vocab_size": 9}
    assert load_settings(file, hf_overrides={"vocab_size": 7}).hf_overrides["vocab_size"] == 7


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"prot: 1", "`prot` is unknown"),
        (b"port: many", "`port` is invalid"),
        (b"api_key: 'hunter2\nport: 1", "line 2"),
        (b"api_key: hunter2 x", "without spaces"),
        (b"api_keys: [a, 'hunter2 x']", "without spaces"),
        (b"{replicas: 3, max_replicas: 2}", "`max_replicas` below"),
        (b"- 1", "setting: value"),
        (b"model: caf\xe9", "not UTF-8"),
        (b"namespace: a:b", "`namespace`"),
        (b"override_generation_config: {top_p: 2}", "override_generation_config.top_p"),
        (None, "Cannot read"),
    ],
)
def test_a_bad_file_names_the_cause_and_no_secret(tmp_path, content, cause):
    if content:
        (tmp_path / "c.yaml").write_bytes(content)
    with pytest.raises(StartupError) as error:
        load_settings(tmp_path / "c.yaml")
    assert cause in error.value.message and "hunter2" not in error.value.message


def load_text(tmp_path, text, **given):
    (tmp_path / "c.yaml").write_text(text)
    return load_settings(tmp_path / "c.yaml", **given)


def test_an_entry_inherits_what_is_not_about_one_models_files(tmp_path, monkeypatch):
    monkeypatch.setenv("HEADRACE_QUANTIZE", "int8")
    text = "max-num-seqs: 7\nmax_model_len: 4k\n"
    text += "models: [{model: b, max_num_seqs: null}, {model: c, data-parallel-size: 3, threads: 2}]"
    models = load_text(tmp_path, text, model="a", replicas=2, lora_modules="x=y").all_models()
    facts = [
        (m.model, m.replicas, m.max_num_seqs, m.threads, m.max_model_len, m.quantize, m.enable_lora)
        for m in models
    ]
    assert facts == [
        ("a", 2, 7, None, 4000, "int8", True),
        ("b", 1, 7, None, None, None, False),
        ("c", 3, 7, 2, None, None, False),
    ]


def test_without_a_model_the_first_entry_is_the_main_one_and_passes_nothing_on(tmp_path):
    models = load_text(tmp_path, "models: [{model: a, max_num_seqs: 2}, {model: b}]").all_models()
    assert [(each.model, each.max_num_seqs) for each in models] == [("a", 2), ("b", None)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("models: [{served_model_name: b}]", "needs a `model`"),
        ("models: [b]", "`models"),
        ("models: [{model: b, api_key: hunter2}]", "`api_key` is not a setting of one model"),
        ("models: [{model: b, threads: 0}]", "'b'.*`threads`"),
        ("models: [{model: b, replicas: 0}]", "needs `max_replicas`"),
        ("models: [{model: b, served_model_name: a}]", "two models the name 'a'"),
        ("models: [{model: b}]\nlora_modules: [b=path]", "two models the name 'b'"),
        ("lora_modules: [path]", "name=path"),
        ("admin_key: hunter2\napi_keys: [hunter2]", "also an API key"),
    ],
)
def test_bad_models_and_adapters_are_named(tmp_path, text, cause):
    with pytest.raises(StartupError, match=cause) as error:
        load_text(tmp_path, text, model="a")
    assert "hunter2" not in error.value.message


@pytest.mark.parametrize(
    "value",
    ["a=x,b=y=z", ["a=x", '{"name": "b", "path": "y=z", "base_model_name": "m"}'], {"a": "x", "b": "y=z"}],
)
def test_the_forms_of_lora_modules(value):
    assert load_settings(lora_modules=value).lora_modules == {"a": "x", "b": "y=z"}
