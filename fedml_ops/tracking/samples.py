"""A table of what a model wrote for public prompts."""

from collections.abc import Sequence

_MOST_ROWS = 50


def table(
    prompts: Sequence[Sequence[str]], outputs: Sequence[str], references: Sequence[Sequence[str]]
) -> dict[str, object]:
    """Evenly spaced rows, in the form of `mlflow.log_table`."""
    rows = [
        ["\n".join(prompt), output, targets[0]]
        for prompt, output, targets in zip(prompts, outputs, references, strict=True)
    ]
    return {"columns": ["prompt", "output", "target"], "data": rows[:: -(-len(rows) // _MOST_ROWS)]}
