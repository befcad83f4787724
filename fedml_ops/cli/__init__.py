"""The `fedml-ops` command. Each subcommand parses, calls the Python API, and prints."""

import errno
import os
import signal
import sys

import typer

from fedml_ops.cli import (
    audit,
    budget,
    check,
    compare,
    doctor,
    export,
    init,
    keys,
    ledger,
    plan,
    predict,
    register,
    run,
    search,
    site,
    ui,
    verify,
)
from fedml_ops.errors import FedmlOpsError

_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)

app = typer.Typer(
    help="Federated LoRA fine-tuning with differential privacy, tracked in MLflow.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("run")(run.command)
app.command("compare")(compare.command)
app.command("search")(search.command)
app.command("register")(register.command)
app.command("verify")(verify.command)
app.command("predict")(predict.command)
app.command("export")(export.command)
app.command("keys")(keys.command)
app.command("check")(check.command)
app.command("plan")(plan.command)
app.command("audit")(audit.command)
app.add_typer(budget.app, name="budget")
app.add_typer(ledger.app, name="ledger")
app.command("site")(site.command)
app.command("link")(site.link)
app.command("credentials")(site.credentials)
app.command("doctor")(doctor.command)
app.command("ui")(ui.command)
app.command("init")(init.command)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(prog_name="fedml-ops")
    except Exception as error:
        if os.environ.get("FEDML_OPS_DEBUG"):
            raise
        if isinstance(error, FedmlOpsError):
            message, status = str(error), error.exit_status
        elif isinstance(error, OSError) and error.errno in _DISK_FAULTS:
            where = f"{error.filename}: " if error.filename else ""
            message, status = f"{where}{error.strerror}. Check free space and permissions.", 1
        else:
            message, status = f"{error!r}. Set FEDML_OPS_DEBUG=1 to see where it came from.", 1
        typer.echo(f"error: {message}", err=True)
        sys.exit(status)
