"""The TensorFlow engine. Importing this package imports TensorFlow."""

import os

from rlexport.formats.errors import import_extra

# Left alone, TensorFlow takes nearly all the memory of every card that it sees, even to run on the CPU.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
import_extra("tensorflow", "tensorflow", "Running or exporting a policy with TensorFlow")
