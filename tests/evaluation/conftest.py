from tests.clients.conftest import boxwright, chinese_font, server

__all__ = ["boxwright", "chinese_font", "server"]
