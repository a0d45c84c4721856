"""The torch engine. Importing this package imports torch."""

from rlexport.errors import import_extra

import_extra("torch", "torch", "The torch engine")
