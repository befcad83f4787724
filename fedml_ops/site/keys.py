"""A site's keys: the lasting one that signs its reports, and each run's pairwise masks.

Each pair of sites derives one stream; one adds it, and one subtracts. No mask is ever revealed. If
a site is missing, or was told anything else than the others, the sum stays uniform. To go on
without a site, the others agree new keys.
"""

import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ed25519
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF, HKDFExpand
from filelock import FileLock
from numpy.typing import NDArray

from fedml_ops.common.durable import write_durably
from fedml_ops.common.errors import InputError, RefusedError
from fedml_ops.config.settings import Settings
from fedml_ops.privacy.noise import grid
from fedml_ops.protocol.masking import CHECK_WORDS, KeyOffer, Words
from fedml_ops.protocol.recipe import Sharing
from fedml_ops.protocol.release import Release, SitePlan
from fedml_ops.protocol.reports import is_signed, signed_bytes

PinnedKeys = Callable[[str], str | None]
"""From a peer's name to the public key with which it signs."""

_KEY_BYTES = 32
_WIDEST_DRAW = 9
"""In deviations. All sites' noise together is never that far out."""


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


def require_roster(site: str, roster: Sequence[str], sharing: Sharing) -> None:
    if site not in roster or not sharing.honest_sites <= len(set(roster)) == len(roster):
        raise RefusedError(
            f"Site {site!r} refuses a roster that lacks it, names a site twice, or has fewer than "
            f"{sharing.honest_sites} sites."
        )


class Masks:
    """For one opening of a run. Its secret is only in memory, so no restored copy can reuse it."""

    def __init__(self, run_id: str, plan: SitePlan, sharing: Sharing, signer: SigningKey) -> None:
        self._run_id, self._plan, self._sharing = run_id, plan, sharing
        self._secret = X25519PrivateKey.from_private_bytes(os.urandom(_KEY_BYTES))
        key = self._secret.public_key().public_bytes_raw().hex()
        signature = signer.sign(KeyOffer.document(run_id, plan.site, key))
        self.offer = KeyOffer(key=key, signature=signature)
        self._offers: dict[str, str] = {}
        self._keys: dict[str, bytes] = {}
        self.missing: tuple[str, ...] = ()
        """The sites of the roster that it has not met."""

    @property
    def has_met(self) -> bool:
        return bool(self._keys)

    def meet(
        self, offers: Mapping[str, KeyOffer], roster: Sequence[str], pinned: PinnedKeys, terms: str
    ) -> None:
        """Derives a key with each peer. `terms` is all else that the sites must agree on.

        Offers that lack this site's own are from before a restart, and are ignored.

        Raises:
            RefusedError: A peer did not sign its key for this run, or the site has met others.
        """
        site, keys = self._plan.site, {name: offer.key for name, offer in offers.items()}
        missing = tuple(sorted({*roster} - keys.keys()))
        if site not in keys or keys.keys() - {*roster} or len(missing) > self._sharing.may_lose:
            raise RefusedError(
                f"Site {site!r} refuses keys that are not those of the run's roster."
            )
        if keys[site] != self.offer.key:
            return
        for name in keys.keys() - {site}:
            document, signature = (
                KeyOffer.document(self._run_id, name, keys[name]),
                offers[name].signature,
            )
            if not is_signed(document, public_key=pinned(name) or "", signature=signature):
                raise RefusedError(
                    f"Site {site!r} refuses the key of {name!r}: it is not signed by the key that "
                    "`peers` pins for that site."
                )
        if self._offers not in ({}, keys):
            raise RefusedError(f"Site {site!r} has other keys of its peers. Resume the run.")
        shares = [r.model_dump() for r in self._plan.releases if r.honest_sites > 1]
        agreed = {"terms": terms, "offers": keys, "releases": shares}
        context = hashlib.sha256(signed_bytes(agreed)).digest()

        def pair_key(name: str) -> bytes:
            # With the pair's names in it, a peer that offers another's key gets no equal stream,
            # which would cancel that other's.
            pair = signed_bytes({"purpose": "masks", "pair": sorted([site, name])})
            shared = self._secret.exchange(
                X25519PublicKey.from_public_bytes(bytes.fromhex(keys[name]))
            )
            return HKDF(SHA256(), _KEY_BYTES, context, pair).derive(shared)

        self.missing = missing
        self._offers, self._keys = keys, {name: pair_key(name) for name in keys if name != site}

    def hide(self, noised: NDArray[np.float64], release: Release, label: str) -> Words:
        """`noised` lies on the release's grid. No two sums of a run may have the same `label`."""
        if not self.has_met:
            raise RefusedError(f"Site {self._plan.site!r} has not been given its peers' keys.")
        size = self._word_size(release)
        steps = np.append(noised / grid(release.deviation), np.zeros(CHECK_WORDS))
        words = np.rint(steps).astype(np.int64).astype(f"<u{size}")
        zeros, stream = bytes(words.nbytes), np.empty_like(words)
        for name, key in self._keys.items():
            own = HKDFExpand(SHA256(), _KEY_BYTES, label.encode()).derive(key)
            cipher = Cipher(algorithms.ChaCha20(own, bytes(16)), None).encryptor()
            cipher.update_into(zeros, stream.view(np.uint8).data)
            (np.add if self._plan.site < name else np.subtract)(words, stream, out=words)
        return words

    def _word_size(self, release: Release) -> int:
        """In bytes, so that the sum cannot wrap. Sizes may have been rounded down."""
        sharing, sites = self._sharing, len(self._offers) + len(self.missing)
        units = max(sites * (sharing.mean_units + 1), sharing.validation_units)
        largest = 2 * units * (release.clip or 0) + sites * _WIDEST_DRAW * release.deviation
        return 4 if largest / grid(release.deviation) < 2**31 else 8
