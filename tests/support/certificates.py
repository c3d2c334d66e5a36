"""A throwaway certificate authority, and a certificate from it for this machine."""

import datetime
import ipaddress
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


class Certificates(NamedTuple):
    ca: Path
    cert: Path  # for the host, 127.0.0.1 and any other addresses, as a server or a client
    key: Path


def make_certificates(folder: Path, host: str = "localhost", addresses=()) -> Certificates:
    folder.mkdir(parents=True, exist_ok=True)
    ca_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    signs = x509.KeyUsage(True, False, False, False, False, True, True, False, False)
    names = [x509.DNSName(host)]
    names += [x509.IPAddress(ipaddress.ip_address(each)) for each in ("127.0.0.1", *addresses)]
    paths = Certificates(folder / "ca.pem", folder / "cert.pem", folder / "key.pem")
    paths.ca.write_bytes(_issue("test-ca", ca_key, ca_key, x509.BasicConstraints(True, 0), signs))
    paths.cert.write_bytes(_issue(host, key, ca_key, x509.SubjectAlternativeName(names)))
    pem = (serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8)
    paths.key.write_bytes(key.private_bytes(*pem, serialization.NoEncryption()))
    return paths


def _issue(name, key, ca_key, *extensions):
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(
        issuer_name=x509.Name.from_rfc4514_string("CN=test-ca"),
        subject_name=x509.Name.from_rfc4514_string(f"CN={name}"),
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - day,
        not_valid_after=now + day,
    )
    for extension in (
        *extensions,
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key()),
    ):
        builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints))
    return builder.sign(ca_key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
