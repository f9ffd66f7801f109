from tests.clients.conftest import boxwright, clients_repo, server

__all__ = ["boxwright", "clients_repo", "server"]
