"""Turns prompts into the vectors that a network takes, and keeps those that were used most lately."""

import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from boxwright.cpu.network import open_session
from boxwright.manifest import PROMPT_PLACE, Detector, Prompting
from boxwright.prompts import CACHED_PROMPTS, vector_rows
from boxwright.refusal import RefusalError


class TextEncoder:
    """Threads may share one. It encodes each prompt alone, so a vector never depends on its company."""

    def __init__(self, prompting: Prompting, folder: Path) -> None:
        from tokenizers import Tokenizer  # here, because other models have no use for it

        self._template = prompting.template
        self._tokenizer = Tokenizer.from_file(str(folder / prompting.tokenizer))
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._tokenizer.encode_special_tokens = True  # so "<|endoftext|>" in a prompt is only text
        # However many new prompts come, they take one core.
        self._session = open_session(folder / prompting.encoder, threads=1)
        (port,) = self._session.get_inputs()
        self._input, self._length = port.name, port.shape[1]
        self._lock = threading.Lock()
        self._vectors: OrderedDict[str, bytes] = OrderedDict()

    @property
    def most_tokens(self) -> int:
        """Of a prompt, beside those of the template."""
        return int(self._length - len(self._token_ids("")))

    def cached(self, prompts: Sequence[str]) -> bytes | None:
        """Their vectors end to end, if none has to be encoded."""
        with self._lock:
            try:
                for prompt in prompts:
                    self._vectors.move_to_end(prompt)
            except KeyError:
                return None
            return b"".join([self._vectors[prompt] for prompt in prompts])

    def vectors(self, prompts: Sequence[str]) -> Iterator[bytes]:
        """Each prompt's in turn. One that is too long is refused before any is encoded."""
        inputs = [self._input_for(prompt) for prompt in prompts]
        for prompt, token_ids in zip(prompts, inputs, strict=True):
            yield self.cached([prompt]) or self._encode(prompt, token_ids)

    def remember(self, prompt: str, vector: bytes) -> None:
        with self._lock:
            self._vectors[prompt] = vector
            if len(self._vectors) > CACHED_PROMPTS:
                self._vectors.popitem(last=False)

    def _token_ids(self, prompt: str) -> list[int]:
        return list(self._tokenizer.encode(self._template.replace(PROMPT_PLACE, prompt)).ids)

    def _input_for(self, prompt: str) -> NDArray[np.int64]:
        ids = self._token_ids(prompt)
        if (excess := len(ids) - self._length) > 0:
            most = self.most_tokens
            raise RefusalError(
                "parameter",
                f"the prompt {prompt!r:.80} has {most + excess} tokens, and the limit is {most}; "
                "a short English word is one token",
            )
        # A token sees only those before it, so the padding needs no mask.
        return np.array([ids + [0] * -excess], np.int64)

    def _encode(self, prompt: str, token_ids: NDArray[np.int64]) -> bytes:
        vector: bytes = self._session.run(None, {self._input: token_ids})[0].tobytes()
        self.remember(prompt, vector)
        return vector


def open_text_encoder(detector: Detector, folder: Path) -> TextEncoder | None:
    """None for a model that reads no text. It starts with the vectors that the build stored."""
    if (prompting := detector.prompting) is None:
        return None
    encoder = TextEncoder(prompting, folder)
    rows = vector_rows(prompting, (folder / prompting.trial_vectors).read_bytes())
    for prompt, row in zip(prompting.trial_prompts, rows, strict=True):
        encoder.remember(prompt, row.tobytes())
    return encoder
