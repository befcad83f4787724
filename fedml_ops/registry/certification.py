"""Packages the runs that passed the gate, and applies the limits that need a packaged model."""

import tempfile
from datetime import UTC, datetime
from pathlib import Path

from fedml_ops.config.policy import Form, Policy
from fedml_ops.errors import RefusedError
from fedml_ops.model.adapter import spec_of
from fedml_ops.protocol.recipe import ModelSpec
from fedml_ops.registry import claims, packaging, public, rules, totals
from fedml_ops.registry.certificate import Certificate, PretrainedModel
from fedml_ops.registry.forms import write_adapter_form
from fedml_ops.registry.gate import Candidate
from fedml_ops.registry.rules import Violation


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
                forms = {form: packaging.package(source, form, folder, records)}
            except RefusedError as error:
                return (Violation(str(error)),)
            if violations := tuple(rules.cost_violations(self._policy, form, forms[form])):
                self._too_costly[spec] = violations
                return violations
            if form != "adapter":
                exact = packaging.package(source, "adapter", Path(scratch, "exact"), records)
                forms = {"adapter": exact, form: forms[form]}
        draft = Certificate(
            **dict(claims.claim(evidence, candidate.round)),
            name=self._name,
            version=None,
            total=totals.total(evidence, candidate.accounts),
            issued=datetime.now(UTC).replace(microsecond=0),
            assumptions=claims.assumptions(evidence),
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
            lineage=tuple(ancestor.generation for ancestor in evidence.ancestors),
        )
        violations = tuple(rules.certificate_violations(self._policy, draft, evidence))
        return violations or packaging.seal(folder, draft)
