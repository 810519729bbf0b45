"""`python -m fusedformer`."""

from fusedformer.cli import main

if __name__ == "__main__":
    main()
