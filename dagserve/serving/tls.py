"""A server's certificate and key."""

import os
import ssl
from pathlib import Path

import attrs

from dagserve.errors import Error


@attrs.frozen
class Tls:
    """Two PEM files. The certificate's may hold its chain, and the key has no passphrase."""

    certificate: Path
    key: Path

    @classmethod
    def of(cls, certificate: str | os.PathLike[str] | None, key: str | os.PathLike[str] | None) -> "Tls | None":
        if certificate is None:
            if key is not None:
                raise ValueError("tls_key= needs tls_cert= too")
            return None
        return cls(Path(certificate).expanduser(), Path(key or certificate).expanduser())

    def context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self.certificate, self.key, password="")  # Never a prompt.
        except OSError as cause:
            raise Error(
                f"cannot use {self.certificate} and {self.key} as a PEM certificate and its key: {cause}"
            ) from None
        return context
