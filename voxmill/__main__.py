import sys

from voxmill.cli.main import main

sys.exit(main())
