"""What the sandbox needs of an HTTP proxy, and how programs in a jail are pointed to it."""

import json
import socket
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from runwright.sandbox.access import GUEST_CODE
from runwright.sandbox.broker import Broker
from runwright.settings.hosts import HostPattern
from runwright.work import WorkContext

PYTHON_CLIENTS = GUEST_CODE / "proxied"
"""The folder for `PYTHONPATH` whose module leads Python's clients to the proxy."""
LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")
TRUST_VARIABLES = (
    *("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO"),
    *("NODE_EXTRA_CA_CERTS", "AWS_CA_BUNDLE", "HTTPLIB2_CA_CERTS"),
)


class ProxyPort(Protocol):
    """The proxy's port for one guest process, which tells the proxy whose requests arrive."""

    def listen(self, listener: socket.socket) -> None:
        """Takes over a socket that listens on the jail's loopback.

        A jail with no loopback gives half of a pair, on which each byte asks for a connection.
        """

    def serving(self, broker: Broker, work: WorkContext) -> AbstractContextManager[list[str]]:
        """Accepts requests during a block. The list collects the reasons why some got no reply."""

    def disconnect(self) -> None:
        """Ends the open connections, and their requests."""

    def close(self) -> None: ...


class JailProxy(Protocol):
    certificate: bytes
    """The certificate, in PEM, of the authority that signs for every host."""

    def new_port(self, user: str) -> ProxyPort: ...


def prepare_clients(proxy: JailProxy, hosts: Sequence[HostPattern], folder: Path) -> dict[str, str]:
    """Writes the files that make HTTP clients trust the proxy, and returns their variables.

    The supervisor adds the variables with the proxy's address.
    """
    authority, wgetrc = folder / "authority.pem", folder / "wgetrc"
    authority.write_bytes(proxy.certificate)
    wgetrc.write_text(f"ca_certificate = {authority}\n", "utf-8")
    # These mean the jail's own loopback, unless the operator has listed the host's by that name.
    listed = {pattern.host for pattern in hosts}
    direct = ",".join(name for name in LOOPBACK_NAMES if name not in listed)
    for_old_node = json.dumps(str(GUEST_CODE / "node" / "proxy.cjs"), ensure_ascii=False)
    return {
        **dict.fromkeys(TRUST_VARIABLES, str(authority)),
        **dict.fromkeys(("NO_PROXY", "no_proxy"), direct),
        "SANDBOX_HOSTS": " ".join(f"{pattern.host}:{pattern.port or ''}" for pattern in hosts),
        "SYSTEM_WGETRC": str(wgetrc),
        "NODE_USE_ENV_PROXY": "1",
        "NODE_OPTIONS": f"--require {for_old_node}",
    }
