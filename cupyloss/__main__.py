"""``python -m cupyloss`` checks the installation."""

import sys

from cupyloss._selfcheck import main

if __name__ == "__main__":
    sys.exit(main())
