"""Renders the chart, and gives a pod's containers what the kubelet would."""

import base64
import re

import yaml

from tests.deploy.stage import DEPLOY, tool

CHART = DEPLOY / "helm" / "tensortap"
IMAGE = {"image": {"repository": "registry.example.com/tensortap"}}
PLAINTEXT = {"tls": {"allowPlaintext": True}}


def helm_template(values, **options):
    arguments = ("tensortap", CHART, "--namespace=tensortap", "--values=-")
    return tool("helm", "template", *arguments, input=yaml.safe_dump(values), **options)


def render(**values):
    """The release's objects by kind."""
    documents = yaml.safe_load_all(helm_template(IMAGE | PLAINTEXT | values).stdout)
    return {document["kind"]: document for document in documents if document}


def contents(secret):
    """A rendered Secret, in the form that `Pod` takes."""
    data = {key: base64.b64decode(value).decode() for key, value in secret["data"].items()}
    return {secret["metadata"]["name"]: data}


class Pod:
    """A Deployment's pod. `secrets` holds texts by name and key, and `fields` the downward API."""

    def __init__(self, deployment, *, secrets, fields=None):
        template = deployment["spec"]["template"]
        self.spec, self.labels = template["spec"], template["metadata"]["labels"]
        self._secrets = secrets
        labels = {f"metadata.labels['{key}']": value for key, value in self.labels.items()}
        self._fields = labels | (fields or {})
        self._folders = {}

    def enter(self, stage, container):
        """Mount the container's volumes on `stage`, and return its command and its variables."""
        volumes = {volume["name"]: volume for volume in self.spec["volumes"]}
        for mount in container["volumeMounts"]:
            name, path = mount["name"], mount["mountPath"]
            if path != "/tmp":  # the stage itself is in there
                files = self._files(volumes[name])
                self._folders[name] = stage.mount(path, files, source=self._folders.get(name))
        command = [*container.get("command", ["tensortap"]), *container.get("args", [])]
        return command, self._variables(container)

    def _files(self, volume):
        if "emptyDir" in volume:
            return {}
        data, items = self._secrets[volume["secret"]["secretName"]], volume["secret"].get("items")
        return {item["path"]: data[item["key"]] for item in items} if items else data

    def _variables(self, container):
        found = {}
        for entry in container["env"]:
            name = entry["name"]
            if "value" in entry:
                found[name] = re.sub(r"\$\((\w+)\)", lambda match: found[match[1]], entry["value"])
            elif field := entry["valueFrom"].get("fieldRef"):
                found[name] = self._fields[field["fieldPath"]]
            else:
                reference = entry["valueFrom"]["secretKeyRef"]
                data = self._secrets[reference["name"]]
                if reference["key"] in data or not reference.get("optional"):
                    found[name] = data[reference["key"]]
        return found
