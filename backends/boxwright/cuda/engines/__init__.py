"""TensorRT engines: building, caching and running them. The names here need no CUDA packages."""

from boxwright.cuda.engines.building import batch_limit as batch_limit
from boxwright.cuda.engines.building import build_plan as build_plan
from boxwright.cuda.engines.building import builds_slowly as builds_slowly
from boxwright.cuda.engines.building import check_options as check_options
from boxwright.cuda.engines.building import ensure_engine as ensure_engine
from boxwright.cuda.engines.building import load_engine as load_engine
from boxwright.cuda.engines.building import plan_for as plan_for
from boxwright.cuda.engines.building import refusal as refusal
from boxwright.cuda.engines.building import unsupported as unsupported
