import yaml

from tests.support.programs import CHECKOUT, require, run

CHART = CHECKOUT / "docker" / "helm" / "boxwright"
REQUIRED = {"image": "registry.example.com/boxwright:gpu", "models.claim": "models"}


def flags(values):
    return [f"--set={key}={value}" for key, value in values.items()]


def render(values=None):
    """The objects of release `eyes` in namespace `shop`, by kind and name."""
    settings = flags(REQUIRED | (values or {}))
    text = run(require("helm"), "template", "eyes", CHART, "--namespace=shop", *settings)
    return {(item["kind"], item["metadata"]["name"]): item for item in yaml.safe_load_all(text) if item}


def pod_of(objects, component):
    return objects["Deployment", f"eyes-{component}"]["spec"]["template"]
