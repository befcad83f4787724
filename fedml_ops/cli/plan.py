"""`fedml-ops plan`"""


def command() -> None:
    raise NotImplementedError
