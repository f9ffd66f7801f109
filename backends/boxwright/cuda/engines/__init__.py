"""TensorRT engines: building, caching and running them. The names here need no CUDA packages."""

from boxwright.cuda.engines.plans import batch_limit as batch_limit
from boxwright.cuda.engines.plans import build_plan as build_plan
from boxwright.cuda.engines.plans import check_options as check_options
from boxwright.cuda.engines.plans import ensure_engine as ensure_engine
from boxwright.cuda.engines.plans import load_engine as load_engine
from boxwright.cuda.engines.plans import refusal as refusal
from boxwright.cuda.engines.plans import unsupported as unsupported
from boxwright.cuda.engines.provision import plan_for as plan_for
