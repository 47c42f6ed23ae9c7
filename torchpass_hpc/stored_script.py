"""`python -m torchpass_hpc.stored_script SCRIPT [ARGUMENTS]` runs the text that the original ran."""

import sys

from torchpass_hpc import attach
from torchpass_hpc.setup import main_module

del sys.argv[0]
attach.before_script(is_read_by_python=False)
main_module.run(main_module.from_script)
