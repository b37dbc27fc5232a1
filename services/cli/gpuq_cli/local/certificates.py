"""The embedded cluster's CA, and the one certificate that all its servers use."""

import ipaddress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from gpuq_cli.local.cluster import LOOPBACK, SERVER_NAME, Cluster
from gpuq_sdk.files import write_private

CA_LIFE = timedelta(days=30 * 365)
LIFE = timedelta(days=365)
RENEW_BEFORE = timedelta(days=90)
# Rented machines' clocks can be far off.
BACKDATE = timedelta(days=2)


def ensure(cluster: Cluster, host: str, now: datetime | None = None) -> None:
    """Makes what is missing. The certificate is renewed when it nears its end or lacks `host`."""
    now, ca_key, key = now or datetime.now(UTC), _key(cluster.ca_key), _key(cluster.key)
    issuer = _name("gpuq CA")
    if not cluster.ca.exists():
        usage = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
        builder = (
            _builder(issuer, issuer, ca_key, now, CA_LIFE)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(usage, critical=True)
        )
        _sign(builder, ca_key, cluster.ca)
    hosts = dict.fromkeys([SERVER_NAME, "localhost", LOOPBACK, host.strip("[]").lower()])
    names = x509.SubjectAlternativeName([_general_name(each) for each in hosts])
    if cluster.certificate.exists():
        present = x509.load_pem_x509_certificate(cluster.certificate.read_bytes())
        has = present.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        if has == names and present.not_valid_after_utc - now > RENEW_BEFORE:
            return
    # The coordinator also uses this certificate as etcd's client.
    uses = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
    authority = x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key())
    builder = (
        _builder(_name("gpuq"), issuer, key, now, LIFE)
        .add_extension(names, critical=False)
        .add_extension(x509.ExtendedKeyUsage(uses), critical=False)
        .add_extension(authority, critical=False)
    )
    _sign(builder, ca_key, cluster.certificate)


def _key(file: Path) -> ec.EllipticCurvePrivateKey:
    if not file.exists():
        form = (serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8)
        fresh = ec.generate_private_key(ec.SECP256R1())
        write_private(file, fresh.private_bytes(*form, serialization.NoEncryption()))
    key = serialization.load_pem_private_key(file.read_bytes(), None)
    assert isinstance(key, ec.EllipticCurvePrivateKey)
    return key


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _builder(
    subject: x509.Name,
    issuer: x509.Name,
    key: ec.EllipticCurvePrivateKey,
    now: datetime,
    life: timedelta,
) -> x509.CertificateBuilder:
    public, serial = key.public_key(), x509.random_serial_number()
    builder = x509.CertificateBuilder(issuer, subject, public, serial)
    builder = builder.not_valid_before(now - BACKDATE).not_valid_after(now + life)
    return builder.add_extension(x509.SubjectKeyIdentifier.from_public_key(public), critical=False)


def _sign(builder: x509.CertificateBuilder, ca_key: ec.EllipticCurvePrivateKey, file: Path) -> None:
    write_private(
        file, builder.sign(ca_key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
    )
