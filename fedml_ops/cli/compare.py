"""`fedml-ops compare`"""


def command() -> None:
    raise NotImplementedError
