"""The modules of the scripts that have more than one."""
