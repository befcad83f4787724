"""A SQL query that stands for a file of records."""

import re
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, field_validator

from fedml_ops.common.schema import Schema

VARIABLE = re.compile(r"\$\{(\w+)\}")
_SECRET = re.compile(r"://[^/:]*:([^/]*)@|(?:pwd|password|secret|token)\w*(?:=|%3d)([^&;]*)", re.I)
_SQLITE = "sqlite:///"


class Query(Schema):
    url: Annotated[str, Field(min_length=1)]
    """As SQLAlchemy takes it. `${NAME}` stands for that environment variable."""
    query: Annotated[str, Field(min_length=1)]

    @field_validator("url")
    @classmethod
    def _holds_no_secret(cls, url: str) -> str:
        """A pipeline is logged as it is written."""
        if any(VARIABLE.sub("", "".join(found)) for found in _SECRET.findall(url)):
            raise ValueError(
                "holds a password; put it in an environment variable, and write its name in the "
                "URL, as in postgresql://reader:${NOTES_PASSWORD}@host/omop"
            )
        return url

    def starting_at(self, folder: Path) -> Self:
        """With the whole path of a SQLite file."""
        name = self.url.removeprefix(_SQLITE)
        if name == self.url or VARIABLE.match(name):
            return self
        whole = (folder / Path(name).expanduser()).absolute()
        return self.model_copy(update={"url": f"{_SQLITE}{whole}"})
