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
