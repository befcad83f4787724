"""`fedml-ops audit`"""


def command() -> None:
    raise NotImplementedError
