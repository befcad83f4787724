"""`fedml-ops doctor`"""


def command() -> None:
    raise NotImplementedError
