"""The job's key: a private key and its self-signed certificate, which all of its nodes share."""

from datetime import datetime
from pathlib import Path

from ckptorch.base.durable import write_atomically

FILE = "network-key-1.pem"


def renew(directory: Path) -> None:
    """No checkpoint depends on it, so each allocation has its own. Only its owner can read it."""
    write_atomically(directory / FILE, _new_key())


def _new_key() -> bytes:
    # Not at the top, since every command would pay for these imports.
    from cryptography import x509
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key = Ed25519PrivateKey.generate()
    name = x509.Name.from_rfc4514_string("CN=ckptorch")
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=datetime(1970, 1, 1),  # Whatever the nodes' clocks say.
        not_valid_after=datetime(9999, 1, 1),
    ).sign(key, None)
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return private + certificate.public_bytes(Encoding.PEM)
