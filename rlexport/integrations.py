"""The modules where pickles from rlexport 0.1.0 look for an Evaluation and for the Tune callback.

Only unpickling imports this.
"""

import sys

from rlexport.workflows import evaluation, watch
from rlexport.workflows.evaluation import results
from rlexport.workflows.watch import background

sys.modules[f"{__name__}.evaluation"] = evaluation
sys.modules[f"{__name__}.evaluation.results"] = results
sys.modules[f"{__name__}.watching"] = watch
sys.modules[f"{__name__}.watching.callback"] = background
