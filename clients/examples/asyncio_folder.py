"""Detect in a folder of JPEGs with asyncio: python asyncio_folder.py MODEL FOLDER [URL]"""

import asyncio
import sys
from pathlib import Path

from boxwright_client import AsyncClient, Detections


async def main(model: str, folder: str, url: str = "localhost:8001") -> None:
    paths = sorted(path for path in Path(folder).iterdir() if path.suffix.lower() in (".jpg", ".jpeg"))
    names = (path.name for path in paths)
    async with AsyncClient(url) as client:
        async for found in client.detect_many(model, paths, return_errors=True):
            print(next(names), found.labels if isinstance(found, Detections) else found)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
