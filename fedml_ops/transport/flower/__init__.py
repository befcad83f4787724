"""Sites on other machines, reached through a Flower SuperLink."""

from importlib import metadata

from fedml_ops.common.errors import InputError

VERSION = "1.42.0"


def require() -> None:
    """Comes before any import of `runtime`."""
    try:
        found = f"{metadata.version('flwr')} is installed"
    except metadata.PackageNotFoundError:
        found = "it is not installed"
    if found != f"{VERSION} is installed":
        raise InputError(
            f'A real federation needs Flower {VERSION}, and {found}: pip install ".[flower]".'
        )
