"""The server's models, remembered so that cameras can be checked and changed while the server is away."""

from boxwright_client import BoxwrightError, Client, ModelDescription
from boxwright_tools.cameras.problems import Problems

_SERVER = "server"


class ServedModels:
    def __init__(self, client: Client, problems: Problems) -> None:
        self.by_name: dict[str, ModelDescription] = {}  # replaced whole, and only when it changes
        self.is_answering = False
        self._client, self._problems = client, problems

    def ask(self) -> None:
        try:
            served = {model.name: model for model in self._client.models()}
        except BoxwrightError as error:
            self.is_answering = False
            self._problems.note(_SERVER, f"waiting for the server: {error}")
            return
        if served and served != self.by_name:
            self.by_name = served
        self.is_answering = True
        self._problems.clear(_SERVER, "the server answers")
