import threading
import time
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from tests.models.mock_hub import MODEL, MockHub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with MockHub() as hub:
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        for name, value in {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_ASSETS_CACHE": str(tmp_path / "assets"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        no_backoff = SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None})
        monkeypatch.setattr("huggingface_hub.utils._http.time", no_backoff)
        threading.Thread(target=hub.serve_forever, args=(0.005,)).start()
        hub.commit(MODEL)
        yield hub
        hub.shutdown()
