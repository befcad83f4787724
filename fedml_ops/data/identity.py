"""What makes two records the same, and keyed hashes of that."""

import hashlib
import hmac
from collections.abc import Iterable
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from fedml_ops.data.records import SiteData, Text
from fedml_ops.data.spelling import fold


def text_identity(text: Text) -> str:
    """The normalised text. A pair is joined by a tab, which folding leaves in neither half."""
    return "\t".join(map(fold, text))


def keyed_hashes(identities: Iterable[str], *, key: bytes, purpose: str) -> NDArray[np.uint64]:
    """A 64-bit BLAKE2b hash of each identity. Hashes for different purposes are unrelated.

    Ledgers rely on these values from one release to the next, so they must never change.
    """
    keyed = hashlib.blake2b(key=hmac.digest(key, purpose.encode(), "sha256"), digest_size=8)
    digests = bytearray()
    for identity in identities:
        state = keyed.copy()
        state.update(identity.encode(errors="surrogatepass"))
        digests += state.digest()
    return np.frombuffer(digests, dtype="<u8").astype(np.uint64)


def fingerprints(site: SiteData, key: bytes) -> NDArray[np.uint64]:
    """Sorted, unique keyed hashes of the site's normalised texts, from both sides.

    They do not depend on file name, row order, label or group.
    """
    identities = map(text_identity, chain(site.train.texts, site.validation.texts))
    return np.unique(keyed_hashes(identities, key=key, purpose="fingerprint"))
