"""Each site's Ed25519 key, with which it signs its reports."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ed25519
from filelock import FileLock

from fedml_ops.config.settings import Settings
from fedml_ops.durable import write_durably
from fedml_ops.errors import InputError
from fedml_ops.protocol.signatures import signed_bytes


class SigningKey:
    """A private key in a PEM file, made on first use."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(exist_ok=True, mode=0o700)
        with FileLock(path.parent / "lock"):
            if not path.exists():
                _create(path)
        try:
            key = serialization.load_pem_private_key(path.read_bytes(), password=None)
        except (TypeError, ValueError):
            key = None
        if not isinstance(key, ed25519.Ed25519PrivateKey):
            raise InputError(f"{path} is not an Ed25519 key. Restore it, or delete it.")
        self._key = key

    @property
    def public_key(self) -> str:
        return self._key.public_key().public_bytes_raw().hex()

    def sign(self, document: Mapping[str, Any]) -> str:
        return self._key.sign(signed_bytes(document)).hex()


def site_key(settings: Settings, site: str) -> SigningKey:
    """The key with which the site of that name signs on this machine."""
    return SigningKey(_key_path(settings, site))


def is_own(settings: Settings, site: str, public_key: str) -> bool:
    return _key_path(settings, site).exists() and site_key(settings, site).public_key == public_key


def _key_path(settings: Settings, site: str) -> Path:
    return settings.private_path("keys") / f"{hashlib.sha256(site.encode()).hexdigest()[:16]}.pem"


def _create(path: Path) -> None:
    pem = ed25519.Ed25519PrivateKey.generate().private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    write_durably(path, pem, mode=0o600)


def site_keys(*sites: str) -> dict[str, str]:
    """The public key with which each site signs on this machine. A new name gets a new key."""
    settings = Settings.load()
    return {site: site_key(settings, site).public_key for site in sites}
