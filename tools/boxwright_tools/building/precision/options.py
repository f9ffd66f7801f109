"""What a user asks of a reduced-precision build."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from boxwright.manifest import Precision
from boxwright_client.errors import BoxwrightError

Method = Literal["minmax", "entropy", "percentile"]


@dataclass(frozen=True, kw_only=True)
class PrecisionOptions:
    precision: Precision | None = None  # None: FP16 for a detector's graphs on a GPU, otherwise no change
    calibration: Path | None = None
    method: Method = "percentile"
    check_images: Path | None = None  # None: the calibration images
    annotations: Path | None = None
    max_loss: float | None = None
    # Shell-style patterns on layer names.
    keep_fp32: tuple[str, ...] = ()
    keep_fp16: tuple[str, ...] = ()
    skip_photos: bool = False  # with no images, do not compare FP16 with FP32 on our own photos

    @property
    def images(self) -> Path | None:
        """The folder on which the result is compared with FP32."""
        return self.check_images or self.calibration

    @property
    def quantises(self) -> bool:
        return self.precision in ("int8", "fp8")

    def given_flags(self) -> list[str]:
        """The flags, other than --precision, that would be ignored if nothing were converted."""
        values = {
            "--calibration": self.calibration,
            "--check-images": self.check_images,
            "--annotations": self.annotations,
            "--max-loss": self.max_loss,
            "--keep-fp32": self.keep_fp32 or None,
            "--keep-fp16": self.keep_fp16 or None,
        }
        return [flag for flag, value in values.items() if value is not None]

    def check(self) -> None:
        if self.quantises and not self.calibration:
            raise BoxwrightError(
                f"{self.precision} needs --calibration DIR, with images like those to be served"
            )
        if not self.images and (self.annotations or self.max_loss is not None):
            raise BoxwrightError("--annotations and --max-loss need images: add --check-images DIR")
        if self.max_loss is not None and not 0 <= self.max_loss <= 1:
            raise BoxwrightError(f"--max-loss must be from 0 to 1, not {self.max_loss}")
        if self.keep_fp16 and not self.quantises:
            raise BoxwrightError("--keep-fp16 applies to int8 and fp8 only")
