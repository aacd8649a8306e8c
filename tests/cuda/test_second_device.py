import subprocess
import sys


def test_everything_runs_on_a_stand_in_device(pytestconfig):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "tests/second_device"]
    result = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
