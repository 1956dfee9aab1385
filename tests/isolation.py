"""Ray probes cloud metadata addresses as it starts, so tests start it only where nothing can get out."""

import socket

import pytest

needs_loopback_only = pytest.mark.skipif(
    [name for _, name in socket.if_nameindex()] != ["lo"],
    reason="starts Ray, which needs a network namespace with only the loopback interface: use `make test`",
)
