"""The torch engine. Import it only once torch is known to be there."""

from rlexport.errors import import_extra

import_extra("torch", "torch", "The torch engine")
