"""How commands print their results."""

import json
import math
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, cast

from fedml_ops.reporting import terminal
from fedml_ops.reporting.report import Paragraph, Report, Result

if TYPE_CHECKING:
    from pydantic import BaseModel


def print_json(document: Any) -> None:
    """Prints strict JSON, in which the infinite ε of a run without privacy is null."""

    def finite(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: finite(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [finite(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    print(json.dumps(finite(document), default=str))


def show(result: Result, as_json: bool, document: Mapping[str, Any] | None = None) -> None:
    """Prints the result's report and its link. With `--json`, also `document`, or its fields."""
    blocks = list(result.report())
    if url := getattr(result, "url", None):
        blocks.append(Paragraph(f"\nIn MLflow: {url}"))
    if url and not os.environ.get("MLFLOW_TRACKING_URI", "").startswith(("http", "databricks")):
        command = os.environ.get("FEDML_OPS_COMMAND", "fedml-ops")
        blocks.append(Paragraph(f"The link works while `{command} ui` runs.", "aside"))
    say(blocks, as_json)
    if as_json:
        print_json(document or cast("BaseModel", result).model_dump())


def say(report: Report, as_json: bool) -> None:
    terminal.show(terminal.console(as_json=as_json), report)
