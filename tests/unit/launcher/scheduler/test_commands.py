import sys

from torchpass_launcher.scheduler import commands


def test_a_command_outlives_the_signal_that_ends_the_job():
    code = "import os, signal; os.kill(os.getpid(), signal.SIGTERM); print('answered')"
    assert commands.run([sys.executable, "-c", code]) == "answered\n"
