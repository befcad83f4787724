"""Makes each test draw the same noise, batches and ledger keys every time it runs.

The product takes them from the operating system, so a test of what a private run learns would fail
now and then. The draws within one test still differ. A site in a process of its own is not seeded.
"""

import random
import re
from types import SimpleNamespace

import pytest

from fedml_ops.privacy.noise import Randomness
from fedml_ops.site.ledger import tables

_stream = random.Random()


def _start(config, *names):
    _stream.seed(repr((config.getoption("--draw"), *names)))


def _name(node):
    """Without the group, which only a worker of xdist appends."""
    return re.sub(r"@[\w/.]+$", "", node.nodeid)


def pytest_addoption(parser):
    parser.addoption("--draw", type=int, default=0, help="Another number gives other noise.")


def _seed_the_product(patch):
    patch.setattr(Randomness.__init__, "__defaults__", (_stream.randbytes,))
    patch.setattr(tables, "secrets", SimpleNamespace(token_bytes=_stream.randbytes))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    with pytest.MonkeyPatch.context() as patch:
        if not item.get_closest_marker("unseeded"):
            _seed_the_product(patch)
        return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef, request):
    """A shared fixture draws the same whichever test asks for it first."""
    _start(request.config, _name(request.node), fixturedef.argname)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item):
    _start(item.config, _name(item))
