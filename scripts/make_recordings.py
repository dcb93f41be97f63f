"""Makes the bundled recordings again, on this machine. Arguments are passed on to `streamscope generate`."""

import subprocess
import sys

from streamscope.visualizer.bundled import BUNDLED, bundled_path

for name, bundled in BUNDLED.items():
    options = [*bundled.options.split(), *sys.argv[1:], "--trace", str(bundled_path(name))]
    subprocess.run(
        [sys.executable, "-P", "-m", "streamscope.cli", "generate", bundled.prompt, *options], check=True
    )
