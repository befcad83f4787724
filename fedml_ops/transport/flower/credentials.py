"""The certificates and keys of a federation, in one folder for each party."""

import ipaddress
import re
import secrets
import ssl
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives import serialization as forms
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedml_ops.common.errors import InputError, writing

AUTHORITY, TOKEN, SITE_KEY = "ca.crt", "token", "site.key"
LINK_CERTIFICATE, LINK_KEY, KNOWN_SITES = "link.crt", "link.key", "sites"

_LIFETIME = timedelta(days=365)
_SHORTEST_TOKEN = 32
_KEY_HINT = 'Make one with: ssh-keygen -t ecdsa -b 384 -N "" -f site.key'


def make(folder: Path, sites: Sequence[str], hosts: Sequence[str]) -> list[Path]:
    """Writes `link/`, `coordinator/` and `sites/NAME/`. The authority's own key is not kept."""
    for site in sites:
        if not re.fullmatch(r"\w([\w .-]{0,98}\w)?", site):
            raise InputError(f"--site {site!r}: use letters, digits, spaces and - _ . in a name.")
    if not sites or len({site.casefold() for site in sites}) < len(sites):
        raise InputError("Name each site once, as in --site ward --site icu.")
    authority, certificate, key = _certificates([*hosts, "localhost", "127.0.0.1", "::1"])
    token = secrets.token_urlsafe(32).encode()
    link = {AUTHORITY: authority, LINK_CERTIFICATE: certificate, LINK_KEY: key, TOKEN: token}
    parties = {folder / "link": link, folder / "coordinator": {AUTHORITY: authority, TOKEN: token}}
    for site in sites:
        own = ec.generate_private_key(ec.SECP384R1())
        private = own.private_bytes(
            forms.Encoding.PEM, forms.PrivateFormat.OpenSSH, forms.NoEncryption()
        )
        public = own.public_key().public_bytes(forms.Encoding.OpenSSH, forms.PublicFormat.OpenSSH)
        parties[folder / "sites" / site] = {AUTHORITY: authority, SITE_KEY: private}
        link[f"{KNOWN_SITES}/{site}.pub"] = public + b"\n"
    files = {at / name: content for at, held in parties.items() for name, content in held.items()}
    if taken := next((path for path in files if path.exists()), None):
        raise InputError(f"{taken} exists, and keys are never overwritten. Name another folder.")
    with writing(folder):
        for path, content in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(mode=0o644 if path.suffix in (".crt", ".pub") else 0o600, exist_ok=False)
            path.write_bytes(content)
    return list(parties)


def authority(folder: Path) -> bytes:
    """The certificates that the link's own must be signed by."""
    try:
        found = x509.load_pem_x509_certificates(_read(folder / AUTHORITY))
    except ValueError:
        raise InputError(f"{folder / AUTHORITY} is not a PEM certificate. Copy it again.") from None
    return b"".join(certificate.public_bytes(forms.Encoding.PEM) for certificate in found)


def token(folder: Path) -> str:
    text = _read(folder / TOKEN).decode("utf-8-sig", "replace").strip()
    if len(text) < _SHORTEST_TOKEN or not re.fullmatch(r"[!-~]+", text):
        raise InputError(
            f"{folder / TOKEN} must hold one secret word of at least {_SHORTEST_TOKEN} characters. "
            "Make one with: openssl rand -hex 32"
        )
    return text


def site_key(folder: Path) -> ec.EllipticCurvePrivateKey:
    try:
        key: object = forms.load_ssh_private_key(_read(folder / SITE_KEY), None)
    except (TypeError, ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise InputError(f"{folder / SITE_KEY} is not an ECDSA key without passphrase. {_KEY_HINT}")
    return key


def known_sites(folder: Path) -> dict[str, ec.EllipticCurvePublicKey]:
    found: dict[str, ec.EllipticCurvePublicKey] = {}
    for path in sorted((folder / KNOWN_SITES).glob("*.pub")):
        try:
            key: object = forms.load_ssh_public_key(_read(path).removeprefix(b"\xef\xbb\xbf"))
        except (ValueError, UnsupportedAlgorithm):
            key = None
        if not isinstance(key, ec.EllipticCurvePublicKey):
            raise InputError(f"{path} is not an ECDSA public key. {_KEY_HINT}")
        if twin := next((name for name, other in found.items() if other == key), None):
            raise InputError(f"{path} is also the key of {twin!r}. Give each site its own.")
        found[path.stem] = key
    if not found:
        raise InputError(
            f"{folder / KNOWN_SITES} has no NAME.pub. Put each site's public key there."
        )
    return found


def check_link_certificate(folder: Path) -> None:
    certificate, key = folder / LINK_CERTIFICATE, folder / LINK_KEY
    content = _read(certificate), _read(key)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except ssl.SSLError:
        raise InputError(
            f"{certificate} and {key} are not a PEM certificate and its key."
        ) from None
    if (end := x509.load_pem_x509_certificate(content[0]).not_valid_after_utc) < datetime.now(UTC):
        raise InputError(f"{certificate} expired on {end:%Y-%m-%d}. Replace it.")


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror}. `fedml-ops credentials` makes each party's "
            "folder of keys."
        ) from None


def _certificates(hosts: Sequence[str]) -> tuple[bytes, bytes, bytes]:
    """An authority's certificate, and the link's certificate and key, as PEM."""
    own, link = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    now = datetime.now(UTC)

    def draft(subject: str, key: ec.EllipticCurvePrivateKey) -> x509.CertificateBuilder:
        names = ("fedml-ops authority", subject)
        issuer, name = (x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, n)]) for n in names)
        valid = now - timedelta(days=1), now + _LIFETIME
        return (
            x509.CertificateBuilder(
                issuer, name, key.public_key(), x509.random_serial_number(), *valid
            )
            .add_extension(x509.BasicConstraints(key is own, 0 if key is own else None), True)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
            .add_extension(
                x509.AuthorityKeyIdentifier.from_issuer_public_key(own.public_key()), False
            )
        )

    signs_certificates = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
    drafts = (
        draft("fedml-ops authority", own).add_extension(signs_certificates, True),
        draft("fedml-ops link", link)
        .add_extension(x509.SubjectAlternativeName(map(_host, dict.fromkeys(hosts))), False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), False),
    )
    root, leaf = (d.sign(own, hashes.SHA256()).public_bytes(forms.Encoding.PEM) for d in drafts)
    key = link.private_bytes(forms.Encoding.PEM, forms.PrivateFormat.PKCS8, forms.NoEncryption())
    return root, leaf, key


def _host(name: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(name))
    except ValueError:
        if not re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9.-]*[A-Za-z0-9])?", name):
            raise InputError(
                f"--host {name}: give a name or an IP address, with no port."
            ) from None
        return x509.DNSName(name)
