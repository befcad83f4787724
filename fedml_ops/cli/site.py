"""`fedml-ops site`"""


def command() -> None:
    raise NotImplementedError
