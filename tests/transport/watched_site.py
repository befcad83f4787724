"""Has `fedml-ops site` note what it trains and sends, and lets it be held in mid-round.

While the file `hold` in its folder holds a round's number, that round stops once it is charged.
"""

import hashlib
import json
import time
from pathlib import Path

from fedml_ops.protocol.messages import Message
from fedml_ops.site.keys import Masks
from fedml_ops.site.server import SiteServer
from fedml_ops.site.training import LocalTrainer

handle, update, hide = SiteServer.handle, LocalTrainer.update, Masks.hide
asked = {}


def note(file, *row):
    with Path(file).open("a") as rows:
        print(json.dumps(row), file=rows)


def noting_handle(host, request):
    asked.update(Message.decode(request).header.model_dump(include={"type", "run_id", "round"}))
    reply = handle(host, request)
    arrays = Message.decode(reply).arrays
    for name, kind in {"shift": "centre", "update": "gradient", "counts": "metrics"}.items():
        if name in arrays:
            note("sent", asked["run_id"], kind, hashlib.sha256(arrays[name].tobytes()).hexdigest())
    return reply


def held_update(*arguments, **options):
    note("trained", asked["run_id"], asked["round"])
    wait()
    return update(*arguments, **options)


def held_share(*arguments):
    wait()
    return hide(*arguments)


def wait():
    while Path("hold").read_text() == str(asked.get("round")):
        Path("held").touch()
        time.sleep(0.1)


def watch():
    Path("hold").write_text("")
    SiteServer.handle, LocalTrainer.update, Masks.hide = noting_handle, held_update, held_share
