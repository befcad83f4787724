"""`fedml-ops keys`"""


def command() -> None:
    raise NotImplementedError
