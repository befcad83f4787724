"""Masked sums as they cross the wire: whole numbers modulo 2³² or 2⁶⁴, each uniform by itself."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, StringConstraints

from fedml_ops.common.errors import RefusedError
from fedml_ops.common.schema import Positive, Schema

Words = NDArray[np.unsignedinteger[Any]]
Hex = Annotated[str, StringConstraints(pattern="^[0-9a-f]*$", max_length=128)]

CHECK_WORDS = 2
"""Zeros at the end of each share. They add up to zero only if all masks cancel."""


class KeyOffer(Schema):
    """A site's X25519 key for one run, signed with its lasting Ed25519 key."""

    key: Hex
    signature: Hex

    @staticmethod
    def document(run_id: str, site: str, key: str) -> dict[str, str]:
        return {"purpose": "masks", "run_id": run_id, "site": site, "key": key}


class MaskedShare(Schema):
    """One site's part of a sum, as it signs it. The gate adds those up as the coordinator did."""

    words: tuple[Annotated[int, Field(ge=0, lt=2**64)], ...]
    bits: Literal[32, 64]
    spacing: Positive

    @classmethod
    def of(cls, words: Words, spacing: float) -> "MaskedShare":
        return cls(words=words.tolist(), bits=64 if words.itemsize == 8 else 32, spacing=spacing)

    @property
    def array(self) -> Words:
        return np.array(self.words, np.uint64).astype(f"<u{self.bits // 8}")


def unmasked(shares: Sequence[Words], spacing: float) -> NDArray[np.float64]:
    """The sum of all sites' shares.

    Raises:
        RefusedError: A share is missing, or the sites were not told the same.
    """
    total = np.zeros_like(shares[0])
    is_alike = all((share.dtype, share.shape) == (total.dtype, total.shape) for share in shares)
    for share in shares if is_alike else ():
        total += share
    if not is_alike or total[-CHECK_WORDS:].any():
        raise RefusedError(
            "the sites' masks do not cancel, so they were not all given the same run, peers and "
            "weights"
        )
    return total[:-CHECK_WORDS].view(f"<i{total.itemsize}") * spacing
