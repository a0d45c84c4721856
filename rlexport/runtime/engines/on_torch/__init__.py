"""The torch engine. Import it only once torch is known to be there."""
