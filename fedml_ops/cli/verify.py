"""`fedml-ops verify`"""


def command() -> None:
    raise NotImplementedError
