"""A site's pairwise masks. Each pair of sites derives one stream; one adds it, and one subtracts.

No mask is ever revealed. If a site is missing, or was told anything else than the others, the sum
stays uniform.
"""

import hashlib
import os
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF, HKDFExpand
from numpy.typing import NDArray

from fedml_ops.errors import RefusedError
from fedml_ops.privacy.noise import grid
from fedml_ops.protocol.masking import CHECK_WORDS, KeyOffer, Words
from fedml_ops.protocol.recipe import Sharing
from fedml_ops.protocol.release import Release, SitePlan
from fedml_ops.protocol.signatures import is_signed, signed_bytes
from fedml_ops.site.signing import SigningKey

PinnedKeys = Callable[[str], str | None]
"""From a peer's name to the public key with which it signs."""

_KEY_BYTES = 32
_WIDEST_DRAW = 9
"""In deviations. All sites' noise together is never that far out."""


def new_secret() -> str:
    return os.urandom(_KEY_BYTES).hex()


def offer(secret: str, run_id: str, site: str, signer: SigningKey) -> KeyOffer:
    key = _private(secret).public_key().public_bytes_raw().hex()
    return KeyOffer(key=key, signature=signer.sign(KeyOffer.document(run_id, site, key)))


def require_roster(site: str, roster: Sequence[str], sharing: Sharing) -> None:
    if site not in roster or not sharing.honest_sites <= len(set(roster)) == len(roster):
        raise RefusedError(
            f"Site {site!r} refuses a roster that lacks it, names a site twice, or has fewer than "
            f"{sharing.honest_sites} sites."
        )


def peer_keys(
    site: str,
    run_id: str,
    roster: Sequence[str],
    offers: Mapping[str, KeyOffer],
    pinned: PinnedKeys,
) -> dict[str, str]:
    """Raises `RefusedError` unless each other site of the roster signed its key for this run."""
    if offers.keys() != set(roster):
        raise RefusedError(f"Site {site!r} refuses keys that are not those of the run's roster.")
    for name, own in offers.items():
        document = KeyOffer.document(run_id, name, own.key)
        identity = pinned(name) or ""
        if name != site and not is_signed(document, public_key=identity, signature=own.signature):
            raise RefusedError(
                f"Site {site!r} refuses the key of {name!r}: it is not signed by the key that "
                "`peers` pins for that site."
            )
    return {name: own.key for name, own in offers.items() if name != site}


class Masks:
    """For one run. `terms` is all that the sites must agree on, besides the roster and releases."""

    def __init__(
        self, secret: str, peers: Mapping[str, str], plan: SitePlan, sharing: Sharing, terms: str
    ) -> None:
        self._site, self._sharing, self._sites = plan.site, sharing, len(peers) + 1
        shares = [r.model_dump() for r in plan.releases if r.honest_sites > 1]
        agreed = {"terms": terms, "roster": sorted([plan.site, *peers]), "releases": shares}
        context, private = hashlib.sha256(signed_bytes(agreed)).digest(), _private(secret)
        own = plan.site, private.public_key().public_bytes_raw().hex()

        def pair_key(name: str, key: str) -> bytes:
            # With the pair's names in it, a peer that offers another's key gets no equal stream,
            # which would cancel that other's.
            pair = signed_bytes({"purpose": "masks", "pair": sorted([own, (name, key)])})
            shared = private.exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(key)))
            return HKDF(SHA256(), _KEY_BYTES, context, pair).derive(shared)

        self._keys = {name: pair_key(name, key) for name, key in peers.items()}

    def hide(self, noised: NDArray[np.float64], release: Release, label: str) -> Words:
        """`noised` lies on the release's grid. No two sums of a run may have the same `label`."""
        size = self._word_size(release)
        steps = np.append(noised / grid(release.deviation), np.zeros(CHECK_WORDS))
        words = np.rint(steps).astype(np.int64).astype(f"<u{size}")
        zeros, stream = bytes(words.nbytes), np.empty_like(words)
        for name, key in self._keys.items():
            own = HKDFExpand(SHA256(), _KEY_BYTES, label.encode()).derive(key)
            cipher = Cipher(algorithms.ChaCha20(own, bytes(16)), None).encryptor()
            cipher.update_into(zeros, stream.view(np.uint8).data)
            (np.add if self._site < name else np.subtract)(words, stream, out=words)
        return words

    def _word_size(self, release: Release) -> int:
        """In bytes, so that the sum cannot wrap. Sizes may have been rounded down."""
        sharing = self._sharing
        units = max(self._sites * (sharing.mean_units + 1), sharing.validation_units)
        largest = 2 * units * (release.clip or 0) + self._sites * _WIDEST_DRAW * release.deviation
        return 4 if largest / grid(release.deviation) < 2**31 else 8


def _private(secret: str) -> X25519PrivateKey:
    return X25519PrivateKey.from_private_bytes(bytes.fromhex(secret))
