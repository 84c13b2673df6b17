from contextlib import ExitStack

import pytest

from headrace.client.jobs.input import Input


@pytest.fixture
def read(tmp_path):
    """The rows of a file with this name and content."""

    def read(name, content, keep=()):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        with ExitStack() as stack:
            return list(Input(tmp_path / name, None, stack, keep).rows())

    return read
