"""`python -m rlexport`."""

from rlexport.cli import main

if __name__ == "__main__":
    main()
