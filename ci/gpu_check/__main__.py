import sys

from ci.gpu_check.check import main

sys.exit(main())
