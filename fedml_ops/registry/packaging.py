"""Packages a run that passed the gate as an MLflow pyfunc, and seals it with its certificate."""

import shutil
import tempfile
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

import mlflow.pyfunc

from fedml_ops.common.errors import RefusedError
from fedml_ops.config.policy import Form, Policy
from fedml_ops.model.adapter import spec_of
from fedml_ops.protocol.recipe import ModelSpec
from fedml_ops.registry import files, forms, public, rules, totals
from fedml_ops.registry.card import model_card
from fedml_ops.registry.certificate import Certificate, Measurement, PretrainedModel
from fedml_ops.registry.evidence import assumptions, claim
from fedml_ops.registry.forms import write_adapter_form
from fedml_ops.registry.gate import Candidate
from fedml_ops.registry.rules import Violation
from fedml_ops.serving import runtime
from fedml_ops.serving.manifest import CLASSIFIER_FORMAT
from fedml_ops.serving.placement import ANYWHERE, LIGHT
from fedml_ops.tables.records import Records

_ALWAYS = ("mlflow", "numpy", "pandas", "tokenizers")
_TORCH = ("safetensors", "torch", "transformers")
_REQUIRED: dict[Form, tuple[str, ...]] = {
    "adapter": (*_TORCH, "peft"),
    "bundle": (*_TORCH, "peft"),
    "merged": _TORCH,
    "int8": ("onnxruntime",),
}


def package(
    source: Path, form: Form, folder: Path, public: Records | None, *, times: bool = False
) -> Measurement:
    """Writes the model in `source` to the new `folder`, less what `seal` adds, and measures it.

    Unless it `times` it at any cost, a CPU reads a large model a tensor at a time.
    """
    from fedml_ops.model.corpus import invented_texts
    from fedml_ops.model.exporting import add_pipeline_files

    with tempfile.TemporaryDirectory() as scratch:
        payload, loader = Path(scratch, files.PAYLOAD.name), Path(scratch, _loader(source))
        forms.convert(source, form, payload)
        predictor = forms.load_predictor(
            payload, ANYWHERE if times else LIGHT._replace(device="auto")
        )
        measured = forms.measure(predictor, payload, public)
        own = Path(runtime.__file__).parent
        shutil.copytree(own, loader, ignore=shutil.ignore_patterns(files.NO_BYTECODE))
        mlflow.pyfunc.save_model(
            str(folder),
            loader_module=loader.name,
            data_path=str(payload),
            code_paths=[str(loader)],
            **predictor.mlflow_interface(invented_texts(2, pairs=predictor.manifest["pairs"])),
            pip_requirements=[_pinned(name) for name in sorted((*_ALWAYS, *_REQUIRED[form]))],
            uv_project_path=scratch,  # Or MLflow copies the working folder's project files.
        )
    add_pipeline_files(predictor, folder, loader.name)
    for marker in sorted((folder / "code").rglob("__init__.py")):
        marker.with_name(files.NO_BYTECODE).write_text("Keeps Python from caching bytecode.\n")
    return measured


def seal(folder: Path, certificate: Certificate) -> Certificate:
    """Writes the card, then the certificate with the hashes of all that `folder` holds."""
    (folder / files.CARD).write_text(model_card(certificate), encoding="utf-8")
    sealed = certificate.model_copy(update={"files": files.model_hashes(folder)})
    (folder / files.CERTIFICATE).write_text(sealed.model_dump_json(indent=1), encoding="utf-8")
    return sealed


def _loader(source: Path) -> str:
    """Python imports a module once, so models of different formats must name theirs differently."""
    stated = files.read_manifest(source)["format_version"]
    return f"fedml_ops_runtime_{max(stated, CLASSIFIER_FORMAT)}"


def _pinned(name: str) -> str:
    return f"{name}=={version(name).partition('+')[0]}"  # PyPI has no local builds, such as +cpu.


class Certifier:
    def __init__(self, name: str, policy: Policy) -> None:
        self._name, self._policy = name, policy
        self.form: Form = policy.form or "adapter"
        self._too_costly: dict[ModelSpec, tuple[Violation, ...]] = {}

    def certify(self, candidate: Candidate, folder: Path) -> Certificate | tuple[Violation, ...]:
        """The certificate of the model that it writes to the new `folder`, or why there is none."""
        adapter, evidence, form = candidate.adapter, candidate.evidence, self.form
        spec = spec_of(adapter)
        if spec in self._too_costly:  # The weights' values change neither size nor latency.
            return self._too_costly[spec]
        pipeline = public.logged_pipeline(candidate.run)
        columns, records = public.columns_of(pipeline, spec), public.held_out(pipeline, spec)
        with tempfile.TemporaryDirectory() as scratch:
            source = Path(scratch, "source")
            try:
                write_adapter_form(adapter, evidence.logits(candidate.round), source, columns)
                times = self._policy.max_latency_ms is not None
                forms = {form: package(source, form, folder, records, times=times)}
            except RefusedError as error:
                return (Violation(str(error)),)
            if violations := tuple(rules.cost_violations(self._policy, form, forms[form])):
                self._too_costly[spec] = violations
                return violations
            if form != "adapter":
                exact = package(source, "adapter", Path(scratch, "exact"), records)
                forms = {"adapter": exact, form: forms[form]}
        draft = Certificate(
            **dict(claim(evidence, candidate.round)),
            name=self._name,
            version=None,
            total=totals.total(evidence, candidate.accounts),
            issued=datetime.now(UTC).replace(microsecond=0),
            assumptions=assumptions(evidence),
            labels=spec.labels,
            pairs=spec.pairs,
            task=spec.task,
            base_model=PretrainedModel(
                name=spec.name, revision=spec.revision, sha256=spec.fingerprint
            ),
            public_validation=candidate.public_validation,
            policy=self._policy,
            form=form,
            forms=forms,
            files={},
            accounts=candidate.accounts,
            sites=dict(candidate.signed),
            lineage=tuple(ancestor.model for ancestor in evidence.ancestors),
        )
        violations = tuple(rules.certificate_violations(self._policy, draft, evidence))
        return violations or seal(folder, draft)
