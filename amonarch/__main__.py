import sys

from amonarch.cli import main

sys.exit(main())
