"""`python -m torpor.bench` is `torpor-bench`."""

import sys

from .launcher import main

sys.exit(main())
