"""`fedml-ops search`"""


def command() -> None:
    raise NotImplementedError
