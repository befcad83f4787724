"""The validation split, under which a unit never changes side."""

import numpy as np

from fedml_ops.data.identity import keyed_hashes
from fedml_ops.data.records import Records, SiteData

PUBLIC_KEY = b"fedml-ops public data"
"""The key for data marked `public`, which thus splits the same on every machine."""


def split(records: Records, *, share: float, key: bytes) -> SiteData:
    """Hold out the units whose keyed hash, mapped to [0, 1), is below `share`.

    A unit's side depends on its identity, the key and the share, and on nothing else. The share
    is therefore met only on average, and either side may be empty.
    """
    hashes = keyed_hashes(records.identities, key=key, purpose="validation")
    held_out = (hashes >> 11) / 2**53 < share
    return SiteData(
        train=records.select(np.flatnonzero(~held_out)),
        validation=records.select(np.flatnonzero(held_out)),
    )
