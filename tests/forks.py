"""Processes that are forked from one that has imported the libraries, which takes ten seconds."""

import multiprocessing
import os
import sys

import pytest

forking = pytest.mark.xdist_group("forks")
"""Sends tests to one worker, where they share a fork server. `test_team.py` is too long to join."""


def forks():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.preloaded"])
    return context


def run_command(arguments, log, environment, folder, prepare):
    """The body of a process that is `fedml-ops`, once `prepare` has been called in it."""
    from fedml_ops.cli import main

    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(output, stream.fileno())
        stream.reconfigure(line_buffering=True)
    if prepare:
        prepare()
    sys.argv = ["fedml-ops", *map(str, arguments)]
    main()
