"""TLS credentials for one local cluster, without which any user could run code on it."""

import ssl
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from distributed import Security

# The key is discarded with the cluster, so a clock change should not invalidate it.
_VALIDITY = timedelta(days=3650)


def create_credentials() -> Security:
    """Like `Security.temporary`, but with an Ed25519 key, which is far faster than RSA to make."""
    key = Ed25519PrivateKey.generate()
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "voxmill")])
    now = datetime.now(UTC)
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - _VALIDITY,
        not_valid_after=now + _VALIDITY,
    ).sign(key, None)
    certificate_pem = certificate.public_bytes(serialization.Encoding.PEM).decode()
    key_pem = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    ).decode()
    roles = ("client", "scheduler", "worker")
    # Every field is set, so that Dask's configuration for another cluster has no effect.
    return Security(
        require_encryption=True,
        tls_ca_file=certificate_pem,
        tls_ciphers=None,
        tls_min_version=ssl.TLSVersion.TLSv1_3,
        tls_max_version=None,
        **{f"tls_{role}_cert": certificate_pem for role in roles},
        **{f"tls_{role}_key": key_pem for role in roles},
    )
