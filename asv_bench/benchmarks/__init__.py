"""The suite that asv runs on each commit."""

import sys
from pathlib import Path

# The harness comes from this checkout. It goes last on the path, so that cupyloss comes from the
# commit that asv installed.
sys.path.append(str(Path(__file__).resolve().parents[2]))
