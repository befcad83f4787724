"""What `doctor` finds."""

from fedml_ops.schema.base import Schema


class Checkup(Schema):
    """One service. `finding` says what was seen, and if it is not `ok`, what to fix."""

    service: str
    ok: bool
    finding: str
