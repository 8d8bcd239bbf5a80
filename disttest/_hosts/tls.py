"""Mutual TLS between the processes of a job, with the job's key as the only secret.

Each process derives the same private key and self-signed certificate, and trusts no other.
"""

from __future__ import annotations

import datetime
import functools
import socket
import ssl
import tempfile

from disttest._hosts.job import Job

_HANDSHAKE_LIMIT = 15.0


def secure(connection: socket.socket, job: Job, is_server: bool) -> ssl.SSLSocket:
    """Takes over the connection, and returns once the peer's certificate is verified."""
    connection.settimeout(_HANDSHAKE_LIMIT)
    secured = context(job, is_server).wrap_socket(connection, is_server)
    secured.getpeercert()  # Raises if the peer had gone, since then ssl skips the handshake.
    return secured


def is_wrong_key(error: OSError) -> bool:
    """Whether this side or the peer has refused the other's certificate."""
    refusals = ("CERTIFICATE_VERIFY_FAILED", "TLSV1_ALERT_UNKNOWN_CA")
    return isinstance(error, ssl.SSLError) and error.reason in refusals


@functools.cache
def context(job: Job, is_server: bool) -> ssl.SSLContext:
    certificate, private_key = _credentials(job)
    made = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
    made.minimum_version = ssl.TLSVersion.TLSv1_3
    made.check_hostname, made.verify_mode = False, ssl.CERT_REQUIRED
    if is_server:
        made.num_tickets = 0  # No connection is ever resumed.
    made.load_verify_locations(cadata=certificate.decode())
    with tempfile.TemporaryFile(buffering=0) as unnamed:  # ssl takes a key only from a path.
        unnamed.write(certificate + private_key)
        made.load_cert_chain(f"/proc/self/fd/{unnamed.fileno()}")
    return made


def _credentials(job: Job) -> tuple[bytes, bytes]:
    """The certificate and its private key, as PEM."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
    from cryptography.hazmat.primitives.kdf.hkdf import HKDF

    seed = HKDF(hashes.SHA256(), 32, salt=None, info=f"disttest {job.name}".encode())
    key = Ed25519PrivateKey.from_private_bytes(seed.derive(job.key))
    # Under one name for all keys, another key would show as a bad signature, like a broken link.
    common_name = key.public_key().public_bytes_raw().hex()
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, common_name)])
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), serial_number=1)
        .not_valid_before(datetime.datetime(1970, 1, 1))  # Whatever a host's clock says.
        .not_valid_after(datetime.datetime(9999, 1, 1))
        .sign(key, None)
    )
    pem, pkcs8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    private_key = key.private_bytes(pem, pkcs8, serialization.NoEncryption())
    return certificate.public_bytes(pem), private_key
