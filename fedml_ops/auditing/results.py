"""What an audit found."""

from typing import Any, Literal

from fedml_ops.protocol.release import Adjacency
from fedml_ops.reporting import figures
from fedml_ops.reporting.report import Paragraph, Report, Result, heading
from fedml_ops.schema import Epsilon, Schema


class AuditResult(Schema, Result):
    """An audit can refute a claim. It can never confirm one."""

    format_version: Literal[1] = 1
    run_id: str
    epsilon_lower: float
    """With probability `confidence`, the true ε at `delta` is at least this."""
    epsilon_claimed: Epsilon
    """Of the audited runs' training releases, under `adjacency`."""
    delta: float
    adjacency: Adjacency
    confidence: float
    refuted: bool
    epsilon_detectable: float
    """The bound that a perfect attack would reach. A higher claim cannot be refuted."""
    canaries: int
    guesses: int
    correct: int
    runs: int
    auc: float
    """The area under the attack's ROC curve; 0.5 is guessing. For secrets, against decoys."""
    repeats: int | None = None
    """This and the rest are for a generative model: the records of each secret's unit."""
    extracted: int | None = None
    """The secrets that it wrote when prompted."""
    extracted_without_privacy: int | None = None
    """The same after training without privacy. If there are none, the audit shows little."""

    @property
    def extraction(self) -> str:
        return (
            f"{self.extracted} of {self.canaries} secrets extracted, each repeated {self.repeats} "
            f"times in one unit; {self.extracted_without_privacy} without privacy"
        )

    def report(self) -> Report:
        relation = ", for replacing one unit" if self.adjacency == "replace_one" else ""
        guessed = (
            f"{self.correct:,} of {self.guesses:,} guesses right, among {self.canaries:,} canaries"
        )
        yield heading(f"Audit {self.run_id}")
        yield (
            "Claimed",
            f"ε ≤ {figures.epsilon(self.epsilon_claimed)} at δ = {self.delta:g}{relation}",
        )
        yield "Measured", f"ε ≥ {self.epsilon_lower:.3f}, with {self.confidence:.0%} confidence"
        yield "Attack", f"{self.extraction if self.repeats else guessed}; AUC {self.auc:.3f}"
        yield "Claim", "refuted" if self.refuted else "not refuted. An audit can never confirm one."
        if self.extracted_without_privacy == 0:
            yield Paragraph(
                "no secret was extracted without privacy either, so this audit shows little. Raise "
                "--repeats.",
                "warning",
            )
        elif not self.refuted and self.epsilon_detectable <= self.epsilon_claimed:
            yield Paragraph(
                f"even a perfect attack would show only ε ≥ {self.epsilon_detectable:.2f}, so this "
                "audit could not have failed. Add canaries, or --set privacy.epsilon=1.",
                "warning",
            )

    def _rows(self) -> list[dict[str, Any]]:
        return [self.model_dump(exclude={"format_version"}, exclude_none=True)]
