import sys

from tests.zoo.sweep import main

sys.exit(main())
