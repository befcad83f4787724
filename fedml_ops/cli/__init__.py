"""The `fedml-ops` command. Each subcommand parses, calls the Python API, and prints."""

import atexit
import gc
import io
import os
import signal
import sys
from typing import Any

import typer
from typer.core import TyperCommand

from fedml_ops.cli import ledger, plan, registry, setup, training
from fedml_ops.common.errors import DISK_FAULTS, FedmlOpsError, remedy, without_secrets

app = typer.Typer(
    help="Federated LoRA fine-tuning with differential privacy, tracked in MLflow.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


class _Command(TyperCommand):
    def get_help(self, ctx: Any) -> str:
        """Typer escapes `[default: …]` for Rich, even where Rich does not print it."""
        return super().get_help(ctx).replace("\\[", "[")


def _add(group: typer.Typer, **commands: Any) -> typer.Typer:
    for name, command in commands.items():
        group.command(name, cls=_Command)(command)
    return group


_add(
    app,
    run=training.run,
    compare=training.compare,
    search=training.search,
    register=registry.register,
)
_add(app, verify=registry.verify, predict=registry.predict, export=registry.export, keys=setup.keys)
_add(app, report=registry.report, serve=registry.serve, personalize=training.personalize)
_add(app, evaluate=training.evaluate, withdraw=ledger.withdraw, revoke=registry.revoke)
_add(app, check=setup.check, plan=plan.plan, audit=training.audit, site=setup.site, link=setup.link)
_add(app, credentials=setup.credentials, doctor=setup.doctor, ui=setup.ui, init=setup.init)
app.add_typer(
    _add(typer.Typer(), show=ledger.show, set=ledger.set_limit),
    name="budget",
    callback=ledger.every_account,
    invoke_without_command=True,
)
app.add_typer(
    _add(
        typer.Typer(), backup=ledger.backup, repair=ledger.repair, **{"new-site": ledger.new_site}
    ),
    name="ledger",
    help="Back the ledger up, repair it, or declare a site new.",
    no_args_is_help=True,
)


def main() -> None:
    gc.set_threshold(100_000)  # At the usual 700, collecting takes a sixth of the imports' time.
    atexit.register(gc.freeze)  # Or Python spends a second at exit on collecting the libraries.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # nohup has it ignored.
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="fedml-ops")
    except Exception as error:
        if os.environ.get("FEDML_OPS_DEBUG"):
            raise
        if isinstance(error, FedmlOpsError):
            message, status = str(error), error.exit_status
        elif isinstance(error, OSError) and error.errno in DISK_FAULTS:
            where = f"{error.filename}: " if error.filename else ""
            message, status = f"{where}{error.strerror}. {remedy(error)}", 1
        else:
            message, status = f"{error!r}. Set FEDML_OPS_DEBUG=1 to see where it came from.", 1
        typer.echo(f"error: {without_secrets(message)}", err=True)
        sys.exit(status)
