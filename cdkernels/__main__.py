import sys

from cdkernels.cli import main

if __name__ == "__main__":
    sys.exit(main())
