"""The links that the commands print."""

import json
import re

from tests.support import write_yaml


def run_search_and_register(call, pipeline, folder):
    """What each command printed as JSON, having checked that it said the same link."""

    def printed(*arguments):
        status, out, said = call(*arguments, "--json")
        assert (status, re.findall(r"In MLflow: (\S+)", said)) == (0, [json.loads(out)["url"]]), (
            said
        )
        return json.loads(out)

    space = {"pipeline": pipeline, "trials": 1, "budget": {"epsilon": 8}}
    space |= {"name": f"{pipeline['name']} search", "space": {"privacy.epsilon": [2]}}
    policy = write_yaml(folder / "policy.yaml", {"epsilon": 8, "delta": 1e-5})
    run = printed("run", write_yaml(folder / "run.yaml", pipeline), "--name", "<i>first</i>")
    search = printed("search", write_yaml(folder / "search.yaml", space))
    model = printed("register", "--run", run["run_id"], "--name", "linked", "--policy", policy)
    return run, search, model
