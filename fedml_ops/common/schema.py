"""The base class and field types that every schema shares."""

import unicodedata
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field


class Schema(BaseModel):
    """An immutable value that rejects unknown keys, NaN and infinity."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        ser_json_inf_nan="strings",
    )


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


OneOrMany = BeforeValidator(_listed)
"""Lets a file say `x` for `[x]`."""


def _as_it_looks(name: str) -> str:
    """Two names that look the same must not make two experiments, studies or accounts."""
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in name):
        raise ValueError("a name cannot hold a line break, a tab or another control character")
    return unicodedata.normalize("NFC", name).replace("\xa0", " ")


Name = Annotated[str, Field(min_length=1, max_length=200), AfterValidator(_as_it_looks)]
SiteName = Annotated[str, Field(min_length=1, max_length=100), AfterValidator(_as_it_looks)]

Keyword = Annotated[
    str, AfterValidator(lambda word: unicodedata.normalize("NFKC", word).casefold())
]
"""The name of a task or a metric. `tasks` knows which there are."""

Positive = Annotated[float, Field(gt=0)]
Count = Annotated[int, Field(ge=1)]
Probability = Annotated[float, Field(gt=0, lt=1)]

LEAST_EPSILON, MOST_EPSILON, LEAST_DELTA, LEAST_CLIP, MOST_CLIP = 1e-4, 1000, 1e-12, 1e-6, 1e6
TargetEpsilon = Annotated[float, Field(ge=LEAST_EPSILON, le=MOST_EPSILON)]
Delta = Annotated[float, Field(ge=LEAST_DELTA, lt=1)]
Clip = Annotated[float, Field(ge=LEAST_CLIP, le=MOST_CLIP)]
Epsilon = Annotated[float, Field(ge=0, allow_inf_nan=True)]
"""A cost that was incurred, which is infinite without privacy."""
