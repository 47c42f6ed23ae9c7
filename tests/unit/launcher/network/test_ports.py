"""The site's range of ports."""

import pytest

from torchpass_launcher.errors import UsageError
from torchpass_launcher.network import addresses
from torchpass_launcher.network.addresses import listen_within


def test_a_full_range_is_refused_by_name():
    with addresses.listen(True) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(UsageError, match=f"network.port_range, {port}-{port}, is taken"):
            addresses.listen(True, (port, port))


@pytest.mark.parametrize("free", [20000, 20004, 20007])
def test_the_one_free_port_is_found(free):
    with addresses.listen(True) as taken:

        def listen(port):
            assert 20000 <= port <= 20007
            return port if port == free else addresses.listen_on(taken.getsockname()[1], True, 1)

        assert listen_within((20000, 20007), listen) == free
