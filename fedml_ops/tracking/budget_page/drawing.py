"""The page as one HTML file, with no script and nothing to fetch."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from fedml_ops.reporting import html
from fedml_ops.tracking.budget_page.sheets import Sheet
from fedml_ops.tracking.model_version import ModelVersion
from fedml_ops.tracking.store import Store
from fedml_ops.tracking.versions import every_version

_MOST_COHORTS = 3
_WIDTH, _HEIGHT = 640, 150


def page_html(sheets: Sequence[Sheet], store: Store | None) -> bytes:
    """Each synthetic cohort has a fresh account, so only the latest are shown."""
    cohorts = sorted((s for s in sheets if s.is_cohort), key=lambda s: s.uses[-1].when)
    lasting = sorted((s for s in sheets if not s.is_cohort), key=lambda s: (s.hospitals, s.as_of))
    return (
        html.template("budget.html")
        .render(
            sheets=[*lasting, *reversed(cohorts[-_MOST_COHORTS:])],
            older_cohorts=max(0, len(cohorts) - _MOST_COHORTS),
            dependents=partial(_dependents, every_version(store)) if store else None,
            chart=_chart,
        )
        .encode()
    )


def _dependents(versions: Sequence[ModelVersion], sheet: Sheet) -> list[ModelVersion]:
    run_ids = {use.run_id for use in sheet.uses}
    return [version for version in versions if version.depends_on(run_ids)]


def _chart(sheet: Sheet) -> dict[str, Any] | None:
    """The total as a staircase over time, in the coordinates of the page's SVG."""
    top = 1.1 * max(sheet.spent.limit or 0, sheet.spent.epsilon, *(u.total for u in sheet.uses))
    if not sheet.uses or not 0 < top < math.inf:
        return None
    start, span = sheet.uses[0].when, (sheet.uses[-1].when - sheet.uses[0].when).total_seconds()

    def y(value: float) -> float:
        return round(_HEIGHT * (1 - value / top), 1)

    points = []
    for use in sheet.uses:
        share = (use.when - start).total_seconds() / span if span else 0
        points.append((round(_WIDTH * (0.04 + 0.92 * share), 1), y(use.total), use))
    return {
        "width": _WIDTH,
        "height": _HEIGHT,
        "points": points,
        "path": f"M0 {_HEIGHT}" + "".join(f"H{x}V{at}" for x, at, _ in points) + f"H{_WIDTH}",
        "limit": sheet.spent.limit and y(sheet.spent.limit),
    }
