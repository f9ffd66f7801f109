import json
import re

from tests.support.programs import CHECKOUT

IMAGES = ("cpu", "gpu", "jetson")
NVIDIA_ENTRYPOINT = "/opt/nvidia/nvidia_entrypoint.sh"


class Dockerfile:
    def __init__(self, image):
        text = (CHECKOUT / "docker" / f"{image}.Dockerfile").read_text().replace("\\\n", " ")
        self._instructions = re.findall(r"^([A-Z]+) (.*)$", text, re.MULTILINE)

    def all(self, keyword):
        return [argument for name, argument in self._instructions if name == keyword]

    def last(self, keyword):
        return self.all(keyword)[-1]

    @property
    def start_command(self):
        """What runs once NVIDIA's script, if there is one, has handed over."""
        words = json.loads(self.last("ENTRYPOINT")) + json.loads(self.last("CMD"))
        return words[1:] if words[0] == NVIDIA_ENTRYPOINT else words

    @property
    def health_command(self):
        return json.loads(self.last("HEALTHCHECK").partition(" CMD ")[2])
