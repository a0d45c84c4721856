"""Where pickles from rlexport 0.1.0 look for `Error`."""

from rlexport.errors import Error as Error
