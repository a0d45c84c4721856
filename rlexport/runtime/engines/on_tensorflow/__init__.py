"""The TensorFlow engine. Importing this package imports TensorFlow."""

import os
from typing import Any

from rlexport.errors import import_extra

# Left alone, TensorFlow takes nearly all the memory of every GPU that it sees, even to run on the CPU.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # It logs a missing driver as an error, CPU or not.
tf: Any = import_extra("tensorflow", "tensorflow", "Running or exporting a policy with TensorFlow")
