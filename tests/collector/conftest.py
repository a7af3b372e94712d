import pytest

from tests.support.redis_server import RedisServer


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def server():
    with RedisServer() as running:
        yield running
