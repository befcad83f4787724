"""Writes 600 made-up triage notes to the CSV file that is named. The name decides which."""

import csv
import sys
import zlib
from pathlib import Path

from fedml_ops.config.data import VITALS_LABELS
from fedml_ops.site.data import vitals
from fedml_ops.tasks import task_named

path = Path(sys.argv[1])
seed = zlib.crc32(path.name.encode())
cohort = vitals.cohort(
    sites=1,
    records_per_site=600,
    validation_share=0,
    seed=seed,
    task=task_named("classify"),
    labels=VITALS_LABELS,
)
(site,) = cohort.sites.values()
labels = [cohort.labels[label] for label in site.train.labels]
with path.open("w", newline="", encoding="utf-8") as file:
    rows = zip((text for (text,) in site.train.texts), labels, strict=True)
    csv.writer(file).writerows([("note", "acuity"), *rows])
