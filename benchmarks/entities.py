"""Spans on MEDDOCAN and NCBI disease: with shared noise, with own noise, and without privacy.

    python benchmarks/entities.py meddocan --data FOLDER

Each document is a unit, and all the training file's are trained on. The data is marked public,
which leaves the noise in training as it is. The first run fills the cache of features.
"""

import argparse
import json
import tarfile
import tempfile
from pathlib import Path
from typing import Any

import fedml_ops

SITES = 4
_DISEASES = ["SpecificDisease", "DiseaseClass", "Modifier", "CompositeMention"]
_SHOWN = ("micro_f1", "micro_precision", "micro_recall", "word_recall")


def meddocan(data: Path, scratch: Path, split: str) -> tuple[dict[str, Any], int]:
    """A pipeline's keys, and the number of its training documents."""
    with tarfile.open(data / "meddocan" / "brat.tar.gz") as archive:
        archive.extractall(scratch, filter="data")
    lines = (
        line for file in scratch.rglob("*.ann") for line in file.read_text("utf-8").split("\n")
    )
    labels = sorted({line.split()[1] for line in lines if line})
    files = {"files": [scratch / "train"], "public_test": scratch / split, "labels": labels}
    return {"data": files, "model": {"name": "google-bert/bert-base-multilingual-cased"}}, 500


def ncbi(data: Path, scratch: Path, split: str) -> tuple[dict[str, Any], int]:
    """The training file repeats one abstract, which would make two units of it."""
    text = (data / "ncbi_disease" / "train.pubtator").read_text("utf-8")
    documents = dict.fromkeys(text.strip().split("\n\n"))
    (train := scratch / "train.pubtator").write_text("\n\n".join(documents), "utf-8")
    files = {"files": [train], "public_test": data / "ncbi_disease" / f"{split}.pubtator"}
    types = {"labels": ["Disease"], "aliases": {"Disease": _DISEASES}}
    return {"data": files | types}, len(documents)


def main() -> None:
    corpora = {"meddocan": meddocan, "ncbi": ncbi}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", choices=corpora)
    parser.add_argument("--data", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--rank", type=int, default=0, help="of LoRA")
    parser.add_argument("--dev", action="store_true", help="score shared noise on the dev file")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        split = "dev" if options.dev else "test"
        keys, units = corpora[options.corpus](options.data.absolute(), Path(scratch), split)
        usual = {"data.public": True, "data.validation": 0, "model.rank": options.rank}
        alone = {"privacy": "off", "data.partition.sites": 1}
        settings: dict[str, dict[str, Any]] = {
            "shared noise": {"data.partition.sites": SITES, "privacy.honest_sites": SITES},
            "own noise": {"data.partition.sites": SITES},
            "one site alone, without privacy": alone | {"data.sample": units // SITES},
            "pooled, without privacy": alone,
        }
        for name, changes in [*settings.items()][: 1 if options.dev else None]:
            pipeline = {"name": options.corpus, "task": "entities"} | keys
            scores = fedml_ops.run(pipeline, overrides=usual | changes).test_scores
            assert scores
            found = {metric: round(scores[metric].value, 3) for metric in _SHOWN}
            print(json.dumps({"run": name} | found), flush=True)


if __name__ == "__main__":
    main()
