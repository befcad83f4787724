"""Errors that are meant for the user: each names its cause and the fix."""


class FedmlOpsError(Exception):
    """Base class. The command line prints the message alone and exits with `exit_status`."""

    exit_status = 1


class InputError(FedmlOpsError):
    """A file, key, value or model name cannot be used."""

    exit_status = 2


class RefusedError(FedmlOpsError):
    """A privacy budget or a policy forbids the request."""

    exit_status = 3
