"""The nested JSON records of FHIR and Label Studio, as flat ones."""

import base64
import json
from collections.abc import Callable, Mapping
from email.message import Message
from typing import Any

from fedml_ops.tables.source import Source

Flat = dict[str, Any] | None
"""None for a record that is left out."""
_Flattener = Callable[[Source, int, Mapping[str, Any]], Flat]


def format_of(fields: Mapping[str, Any]) -> tuple[str, _Flattener] | None:
    if fields.get("resourceType") == "DocumentReference" and "content" in fields:
        return "FHIR", _document_reference
    is_task = "data" in fields and ("annotations" in fields or "completions" in fields)
    return ("Label Studio", _label_studio_task) if is_task else None


def _document_reference(source: Source, number: int, resource: Mapping[str, Any]) -> Flat:
    """A superseded note is kept, since exports mark each note but a patient's last so."""
    if "entered-in-error" in (resource.get("status"), resource.get("docStatus")):
        source.note("left out as entered in error", number)
        return None
    texts = (_plain_text(content["attachment"]) for content in resource["content"])
    if (text := next(filter(None, texts), None)) is None:
        source.note("left out, for having no text/plain attachment with its data in it", number)
        return None
    return {
        "id": resource.get("id"),
        "patient": resource.get("subject", {}).get("reference", "").removeprefix("Patient/"),
        "date": resource.get("date"),
        "status": resource.get("status"),
        "type": _concept(resource.get("type", {})),
        "category": _concept(next(iter(resource.get("category", ())), {})),
        "text": text,
    }


def _plain_text(attachment: Mapping[str, str]) -> str | None:
    header = Message()
    header["Content-Type"] = attachment.get("contentType", "")
    if header.get_content_type() != "text/plain" or "data" not in attachment:
        return None
    return base64.b64decode(attachment["data"]).decode(header.get_content_charset("utf-8"))


def _concept(concept: Mapping[str, Any]) -> str | None:
    coding: Mapping[str, str] = next(iter(concept.get("coding", ())), {})
    return coding.get("display") or concept.get("text") or coding.get("code")


def _label_studio_task(source: Source, number: int, task: Mapping[str, Any]) -> Flat:
    """Its `data`, and as `label` the spans of its ground truth or of its annotators, who agree."""
    flat = {"id": task.get("id")} | task["data"]
    if not source.label:
        return flat
    given = [
        a for a in task.get("annotations", task.get("completions")) if not a.get("was_cancelled")
    ]
    readings = [
        sorted((r["value"] for r in one["result"] if r["type"] == "labels"), key=_place)
        for one in [a for a in given if a.get("ground_truth")] or given
    ]
    if not readings:
        source.note("left out, since nobody has annotated it", number)
        return None
    if any([*map(_place, other)] != [*map(_place, readings[0])] for other in readings):
        raise source.error(
            "its annotators disagree. Mark one annotation as the ground truth, and export again.",
            number,
        )
    return flat | {"label": json.dumps(readings[0])}


def _place(value: Mapping[str, Any]) -> tuple[int, int, list[str]]:
    return value["start"], value["end"], value["labels"]
