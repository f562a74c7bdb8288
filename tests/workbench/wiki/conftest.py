import pytest

from support.wiki import Wiki


@pytest.fixture
def wiki(gesso):
    return Wiki(gesso)
