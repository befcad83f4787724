"""`fedml-ops register`"""


def command() -> None:
    raise NotImplementedError
