import pytest

from tests.server.tools import KEYS, TEMPLATE, long_model
from tests.support.processes import Service, wait_until


@pytest.fixture(scope="package")
def servers():
    """Start both servers together, which saves most of the second one's start-up time."""
    common = ("serve", long_model(), "--threads", 1, "--num-kv-blocks", 16384, "--served-model-name", "tiny")
    with_text = Service(*common, "--chat-template", TEMPLATE, "--max_num_seqs=8")
    keyed = Service(*common, "--skip-tokenizer-init", "--api-key", KEYS[0], "--api-key", KEYS[1])
    try:
        with with_text, keyed:
            yield with_text, keyed
    finally:
        keyed.kill()


@pytest.fixture
def server(servers):
    yield servers[0]
    wait_until(lambda: servers[0].metric("kv_cache_blocks_used") == 0, "every block to be free")
    assert "Traceback" not in servers[0].log


@pytest.fixture
def keyed(servers):
    """A server that has no tokenizer, and requires one of `KEYS`."""
    return servers[1]
