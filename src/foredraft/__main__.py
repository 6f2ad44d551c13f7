"""`python -m foredraft`, which is how torchrun starts it."""

import sys

from foredraft.cli.main import main

sys.exit(main())
