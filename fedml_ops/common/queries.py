"""A SQL query that stands for a file of records."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, field_validator

from fedml_ops.common.schema import Schema

VARIABLE = re.compile(r"\$\{(\w+)\}")
_SECRET = re.compile(r"://[^/:]*:([^/]*)@|(?:pwd|password|secret|token)\w*(?:=|%3d)([^&;]*)", re.I)
_SQLITE = "sqlite:///"
NOT_LOGGED = "<not logged>"


class Query(Schema):
    url: Annotated[str, Field(min_length=1)]
    """As SQLAlchemy takes it. `${NAME}` stands for that environment variable."""
    query: Annotated[str, Field(min_length=1)]

    @field_validator("url")
    @classmethod
    def _holds_no_secret(cls, url: str) -> str:
        """It is logged as it is written."""
        if any(VARIABLE.sub("", "".join(found)) for found in _SECRET.findall(url)):
            raise ValueError(
                "holds a password; put it in an environment variable, and write its name in the "
                "URL, as in postgresql://reader:${NOTES_PASSWORD}@host/omop"
            )
        return url

    @property
    def file(self) -> Path | None:
        """That of a SQLite database."""
        url = os.path.expandvars(self.url)
        return Path(url.removeprefix(_SQLITE)) if url.startswith(_SQLITE) else None

    def starting_at(self, folder: Path) -> Self:
        """With the whole path of a SQLite file."""
        name = self.url.removeprefix(_SQLITE)
        if name == self.url or VARIABLE.match(name):
            return self
        whole = (folder / Path(name).expanduser()).absolute()
        return self.model_copy(update={"url": f"{_SQLITE}{whole}"})


def without_queries(config: Any) -> Any:
    """For a config that is logged. A query's text may list patients."""
    if isinstance(config, list):
        return [*map(without_queries, config)]
    if not isinstance(config, dict):
        return config
    if config.keys() == Query.model_fields.keys():
        return config | {"query": NOT_LOGGED}
    return {key: without_queries(value) for key, value in config.items()}
