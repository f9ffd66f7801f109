"""The whole path in one command: download, export, build, serve, detect and draw."""

from boxwright_tools.demo.walkthrough import run_demo

__all__ = ["run_demo"]
