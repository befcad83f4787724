"""Small models, files and processes for tests."""

import csv
import json
import os
import random
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock

import pytest

import fedml_ops

ROOT = Path(__file__).parent.parent
MINILM = "sentence-transformers/all-MiniLM-L6-v2"

SIGNS = {
    "normal": ["calm", "rested", "walking", "cheerful"],
    "warning": ["feverish", "dizzy", "coughing", "pale"],
    "critical": ["collapsed", "bleeding", "gasping", "unresponsive"],
}
FILLER = ["the", "patient", "is", "was", "and", "today", "seen", "again", "after", "lunch"]


def reference(name):
    with (ROOT / "tests/reference" / name).open() as file:
        return list(csv.DictReader(file))


def blocks(page, heading, language):
    """The code under one heading of the manual."""
    section = (ROOT / page).read_text("utf-8").partition(f"# {heading}\n")[2].partition("\n## ")[0]
    return re.findall(rf"```{language}\n(.*?)```", section, re.S)


def note_rows(count, seed=0, per_patient=1):
    """Distinct notes of varied length, whose words give their label away."""
    rng = random.Random(seed)
    for row in range(count):
        label = rng.choice(list(SIGNS))
        words = rng.choices(SIGNS[label], k=4) + rng.choices(FILLER, k=rng.randint(1, 6))
        yield f"p{seed}-{row // per_patient}", f"{' '.join(words)} {seed}x{row}", label


def write_notes(path, count, seed=0, per_patient=1):
    return write_rows(path, note_rows(count, seed, per_patient))


def small_pipeline(folder, model):
    """The keys of a run on a private file that takes about a second, with LoRA in round 3."""
    return {
        "name": "notes",
        "data": {
            "files": [str(write_notes(folder / "notes.csv", 240))],
            "text": "note",
            "group": "none",
            "label": "acuity",
            "labels": ["normal", "warning", "critical"],
            "partition": {"sites": 2},
        },
        "model": {"name": str(model), "rank": 2, "pool_layers": [1, 3]},
        "training": {"rounds": 3, "head_rounds": 2},
        "privacy": {"epsilon": 8, "delta": 1e-5},
    }


def write_rows(path, rows, header=("patient", "note", "acuity")):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def build_tiny_model(folder, model_type="bert", seed=0, kind="AutoModel", **config):
    """An encoder of three narrow random layers, saved as any model folder is."""
    import torch
    import transformers

    words = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", ".", "it", *FILLER, *SIGNS]
    words += [word for signs in SIGNS.values() for word in signs]
    tokenizer = transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)})
    if model_type not in ("bert", "electra"):
        tokenizer = transformers.DistilBertTokenizer(vocab=tokenizer.get_vocab())
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_dim" if model_type == "distilbert" else "intermediate_size": 64}
    sizes |= {"vocab_size": len(words), "pad_token_id": 1}
    config = transformers.AutoConfig.for_model(
        model_type,
        hidden_size=32,
        num_hidden_layers=3,
        num_attention_heads=2,
        initializer_range=0.1,
        **sizes | config,
    )
    torch.manual_seed(seed)
    getattr(transformers, kind).from_config(config).save_pretrained(folder)
    return folder


class Follower(fedml_ops.RunListener):
    def __init__(self):
        self.rounds, self.warnings = [], []

    def on_start(self, run_id):
        self.run_id = run_id

    def on_round(self, record):
        self.rounds.append(record)

    def on_warning(self, warning):
        self.warnings.append(warning)


@contextmanager
def interrupt(owner, method, is_time=lambda *arguments: True, error=KeyboardInterrupt):
    """Expects `error`, which is raised just after the first call for which `is_time` holds."""
    original, stops = getattr(owner, method), [error]

    def stopping(*arguments, **options):
        result = original(*arguments, **options)
        if stops and is_time(*arguments):
            raise stops.pop()
        return result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, method, stopping)
        with pytest.raises(error):
            yield


def write_yaml(path, config):
    path.write_text(json.dumps(config))
    return path


def command(*arguments):
    return [sys.executable, "-m", "fedml_ops", *map(str, arguments)]


def cli(*arguments, **options):
    """Runs `fedml-ops` in a process of its own."""
    return subprocess.run(command(*arguments), capture_output=True, text=True, **options)


def run_together(pipeline, environment, barrier):
    """The body of one of several processes that start a run at the same moment."""
    import fedml_ops

    os.environ.update(environment)
    barrier.wait()
    fedml_ops.run(pipeline)


def new_client(folder):
    """An MLflow client on a new store."""
    from mlflow import MlflowClient

    from fedml_ops.tracking.store import make_ready

    folder.mkdir(exist_ok=True)
    make_ready(folder / "mlflow.db")
    return MlflowClient(f"sqlite:///{folder / 'mlflow.db'}")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def program(*names):
    """The path of a server or browser. Where it is missing the test skips, except in CI."""
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{names[0]} is not installed")
    return path


@contextmanager
def ui_server():
    """The address of `fedml-ops ui`, once it answers."""
    port = free_port()
    address = f"http://127.0.0.1:{port}"
    with subprocess.Popen(command("ui", "--port", port), stdout=subprocess.DEVNULL) as server:
        try:
            while not answers(f"{address}/health"):
                assert server.poll() is None
                time.sleep(0.5)
            yield address
        finally:
            server.terminate()


def answers(url):
    try:
        with urllib.request.urlopen(url, timeout=60):
            return True
    except OSError:
        return False


@contextmanager
def browser_page():
    from playwright.sync_api import sync_playwright

    path = program("chromium", "chromium-browser", "google-chrome")
    quiet = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=quiet)
        profile = browser.new_context(viewport={"width": 1700, "height": 950})
        profile.set_default_timeout(90_000)
        local = ("http://127.0.0.1", "file:", "blob:", "data:")
        profile.route(lambda url: not url.startswith(local), lambda route: route.abort())
        yield profile.new_page()
        browser.close()


def collect_garbage(client, run_id):
    """Deletes a run for good."""
    from click.testing import CliRunner
    from mlflow.cli import gc

    client.delete_run(run_id)
    uri = client.tracking_uri
    with (
        mock.patch("mlflow.cli.set_tracking_uri"),
        mock.patch.dict(os.environ, MLFLOW_TRACKING_URI=uri),
    ):
        done = CliRunner().invoke(gc, ["--backend-store-uri", uri])
    assert f"{run_id} has been permanently deleted" in done.output, done.exception


@contextmanager
def http_server(answer):
    """The address of a server on loopback, which calls `answer(request)` for each request."""

    class Handler(BaseHTTPRequestHandler):
        do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = do_PATCH = answer

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def coded_notes(count, rng):
    """Notes with any of the labels, or none."""
    import pandas as pd

    codes = [[label for label in SIGNS if rng.random() < 0.35] for _ in range(count)]
    words = (
        [*(w for c in own for w in rng.sample(SIGNS[c], 3)), *rng.sample(FILLER, 2)]
        for own in codes
    )
    notes = [f"{' '.join(own)} {rng.getrandbits(32)}" for own in words]
    return pd.DataFrame({"note": notes, "codes": [";".join(own) for own in codes]})


CHAT_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def build_tiny_writer(
    folder, model_type="llama", template=CHAT_TEMPLATE, dtype="float32", whole=None, **config
):
    """A causal model of two narrow random layers, with a token for each word of the notes.

    `whole` makes the config of a model with a vision tower from that of its text model.
    """
    import tokenizers
    import torch
    import transformers

    bytewise = tokenizers.ByteLevelBPETokenizer()
    words = " ".join([*FILLER, *SIGNS, *(word for signs in SIGNS.values() for word in signs)])
    marks = ["<|end|>", "<|start|>"]
    lines = [words, *words.split(), "system", "user", "assistant"]
    bytewise.train_from_iterator(lines, min_frequency=1, special_tokens=marks, show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(bytewise.to_str()),
        eos_token=marks[0],
        chat_template=template,
    )
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {
        "vocab_size": len(tokenizer) + 3,
        "max_position_embeddings": 128,
        "initializer_range": 0.3,
    }
    sizes |= {"bos_token_id": 0, "eos_token_id": 0}
    if model_type != "gpt2":
        sizes |= {"intermediate_size": 64, "num_key_value_heads": 2}
    torch.manual_seed(0)
    sizes = {key: value for key, value in (sizes | config).items() if value is not None}
    config = transformers.AutoConfig.for_model(model_type, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(whole(config) if whole else config)
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    return folder


def about_the_data(plan):
    """Its warnings, less the advice that any tiny cohort gets."""
    return [line for line in plan.warnings if not re.search("will say little|few for this", line)]
