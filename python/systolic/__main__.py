"""`python -m systolic`."""

import sys

from systolic import cli

sys.exit(cli.main())
