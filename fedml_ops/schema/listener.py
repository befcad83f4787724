"""How a caller follows a run."""

from fedml_ops.schema.results import RoundRecord, RunPlan


class RunListener:
    """Override what you need. An exception that a method raises ends the run."""

    def on_plan(self, plan: RunPlan) -> None:
        """The run is checked and priced, and nothing has been spent."""

    def on_start(self, run_id: str) -> None:
        """Every site has reserved its budget."""

    def on_records(self, count: int) -> None:
        """The encoder has read `count` more records. This is private: show it, never log it."""

    def on_round(self, record: RoundRecord) -> None:
        """A round has ended, and is in MLflow."""

    def on_warning(self, warning: str) -> None:
        """A site or the MLflow server is away, or the target accuracy is likely to be missed."""
