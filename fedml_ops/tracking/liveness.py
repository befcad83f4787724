"""A process that is killed outright cannot end its run, so the next on its host to meet it does."""

from mlflow.entities import Run

from fedml_ops.process import Lease
from fedml_ops.tracking.names import PARENT, TAG
from fedml_ops.tracking.store import Store

RUNNING = "attributes.status = 'RUNNING'"


def this_process() -> dict[str, object]:
    """The tags by which `settled` knows a run's process."""
    lease = Lease.mine()
    return {"host": lease.host, "pid": lease.pid}


def settled(store: Store, run: Run) -> Run:
    """`run`, ended as KILLED if its process has gone and nothing that it left says otherwise."""
    if not _is_orphan(run):
        return run
    client, id = store.client, run.info.run_id
    with store.explaining_faults():
        store.catch_up()
        # A search goes on while any worker does.
        nested = f"{RUNNING} and tags.`{PARENT}` = '{id}'"
        trials = client.search_runs([run.info.experiment_id], nested)
        if _is_orphan(client.get_run(id)) and all(map(_is_orphan, trials)):
            client.set_terminated(id, "KILLED")
        return client.get_run(id)


def _is_orphan(run: Run) -> bool:
    if run.info.status != "RUNNING" or run.info.lifecycle_stage == "deleted":
        return False
    host, pid = (run.data.tags.get(f"{TAG}{key}", "") for key in ("host", "pid"))
    since = float(run.data.tags.get(f"{TAG}resumed_at", run.info.start_time / 1000))
    return pid.isdigit() and Lease(host, int(pid), since).has_ended()
