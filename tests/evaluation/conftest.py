from tests.clients.conftest import boxwright, chinese_font, clients_repo, server

__all__ = ["boxwright", "chinese_font", "clients_repo", "server"]
