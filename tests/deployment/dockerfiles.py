import json
import re

from tests.support.programs import CHECKOUT

IMAGES = ("cpu", "gpu", "jetson")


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
        return json.loads(self.last("ENTRYPOINT")) + json.loads(self.last("CMD"))

    @property
    def health_command(self):
        return json.loads(self.last("HEALTHCHECK").partition(" CMD ")[2])
