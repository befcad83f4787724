"""What the fork server imports once, so that no process that is forked from it has to."""

import importlib
import pkgutil
from contextlib import suppress

import fedml_ops

_LIBRARIES = [
    "mlflow.store.model_registry.sqlalchemy_store",
    "mlflow.store.tracking.sqlalchemy_store",
    "peft",
    "transformers.models.bert.modeling_bert",
    "transformers.models.llama.modeling_llama",
]

with suppress(ImportError):
    from flwr.common import constant

    # A link waits for twice this long before it lets a killed site back in. Flower's least is 10.
    constant.HEARTBEAT_MIN_INTERVAL = 3

_own = [module.name for module in pkgutil.walk_packages(fedml_ops.__path__, "fedml_ops.")]

for name in (*_own, *_LIBRARIES):
    if not name.endswith("__main__"):
        with suppress(ImportError):  # An extra that is not installed.
            importlib.import_module(name)
