"""Writes a registered model to a folder, in any form."""

from pathlib import Path

from fedml_ops.common.errors import InputError
from fedml_ops.config.data import Table, table_or_path
from fedml_ops.config.policy import FORMS, Form
from fedml_ops.config.settings import Settings
from fedml_ops.model.adapter import spec_of
from fedml_ops.registry import files, forms, packaging, public
from fedml_ops.registry.certificate import Certificate
from fedml_ops.registry.locations import opened
from fedml_ops.registry.verification import check
from fedml_ops.registry.versions import log_forms
from fedml_ops.tasks import task_named
from fedml_ops.tracking.lookup import StoredRun, named_run
from fedml_ops.tracking.store import Store


def export(
    model: Path | str, folder: Path | str, *, form: Form, public_test: Table | None = None
) -> Certificate:
    """Verifies a model, and writes it to a new folder as an MLflow model with its certificate.

    The form's size, latency and accuracy are in the certificate, beside those of the adapter, and
    for a registered model they are logged to its run.

    Args:
        model: `models:/NAME@ALIAS`, `models:/NAME/VERSION`, or an earlier export.
        folder: Must not exist yet, or be empty.
        form: `adapter` needs its base model; `bundle`, `merged` and `int8` need no hub.
        public_test: A labelled file, never private records, on which to measure accuracy. By
            default the public test or validation records of the model's run, if they are here.

    Raises:
        RefusedError: The model does not verify.
        InputError: The folder is taken, or the base model is missing or cannot take that form.
    """
    target = Path(folder).expanduser().absolute()
    if form not in FORMS:
        raise InputError(f"There is no form {form!r}. Choose from {', '.join(FORMS)}.")
    with opened(model) as (source, identity), files.staging(target) as scratch:
        certificate, _ = check(source, identity)
        adapter = files.read_adapter(source / files.PAYLOAD / "adapter")
        spec, columns = spec_of(adapter), forms.trained_columns(source / files.PAYLOAD)
        if lack := forms.missing_form(task_named(spec.task), form):
            raise InputError(f"--form: {lack}.")
        store = Store(Settings.load()) if identity else None
        try:
            runs = [StoredRun.of(store, named_run(store, certificate.run_id))] if store else []
        except InputError:  # A model outlives its run.
            runs = []
        records = None
        if public_test is not None:
            records = public.read(
                table_or_path(public_test, "public_test"),
                columns,
                spec.labels,
                task_named(spec.task),
            )
        elif runs:
            records = public.held_out(public.logged_pipeline(runs[0]), spec)
        measured = {
            each: packaging.package(source / files.PAYLOAD, each, Path(scratch, each), records)
            for each in dict.fromkeys(("adapter", form))
        }
        registered = certificate.registered_forms or certificate.forms
        changes = {"form": form, "forms": measured, "registered_forms": registered}
        exported = packaging.seal(Path(scratch, form), certificate.model_copy(update=changes))
        if store and runs:
            log_forms(store, exported)
        Path(scratch, form).replace(target)
    return exported
