"""The example's manifest, as far as that goes without a cluster."""

from pathlib import Path

import pytest

from tests.servers import serving

MANIFEST = Path(__file__).parents[2] / "examples" / "kubernetes.yaml"


def resources():
    import yaml  # uvicorn[standard] brings it.

    return list(yaml.safe_load_all(MANIFEST.read_text()))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_it_fits_the_schemas_of_kubernetes():
    import kubernetes_validate

    kinds = [kubernetes_validate.validate(item, "1.33", strict=True) and item["kind"] for item in resources()]
    assert kinds == ["Deployment", "Service"]


def test_its_command_answers_its_probes(cartpole):
    deployment, service = resources()
    pod = deployment["spec"]["template"]
    (container,) = pod["spec"]["containers"]
    ((port,), (variable,)) = container["ports"], container["env"]
    assert service["spec"]["selector"] == pod["metadata"]["labels"]
    assert service["spec"]["ports"][0]["targetPort"] == port["name"]

    here = {"/models": cartpole.path, "0.0.0.0": "127.0.0.1", str(port["containerPort"]): "0"}
    assert container["args"][0] == "serve" and here.keys() <= set(container["args"])
    arguments = [here.get(word, word) for word in container["args"][1:]]
    with serving(*arguments, env={variable["name"]: "key"}) as server:
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            assert server.http.get(container[probe]["httpGet"]["path"]).status_code == 200
        assert server.http.get("/models").status_code == 401
