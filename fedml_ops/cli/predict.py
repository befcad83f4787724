"""`fedml-ops predict`"""


def command() -> None:
    raise NotImplementedError
