import sys

from tests.opinfo.sweep import main

sys.exit(main())
