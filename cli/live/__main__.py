"""Where the engine's process begins, for `watch` and for `serve`."""

import os
import signal
import sys

from streamscope.cli import pipe
from streamscope.cli.imports import large_imports
from streamscope.cli.live.connection import ScreenConnection
from streamscope.cli.live.protocol import decode_startup
from streamscope.tracing.failures import describe


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    startup = decode_startup(sys.stdin.buffer.read())
    options = startup.options
    screen = ScreenConnection(pipe.from_argument(sys.argv[1]), startup.terminal)
    try:
        screen.show_progress("Importing torch and Triton", None)
        with large_imports():
            from streamscope.cli.live.conversation import Conversation
            from streamscope.cli.prepare import new_chat, prepared

        if startup.serving:
            from streamscope.cli.live.server import serve

            serve(options, startup.serving, screen)
            os._exit(0)  # all is said, and the web's threads need not be waited for
        else:
            with prepared(new_chat, options, screen.show_progress, screen.send) as chat:
                Conversation(chat, screen, options.prompt).run()
    except Exception as error:
        screen.send([describe(error)])
    except SystemExit:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.killpg(0, signal.SIGTERM)  # at once, and with any compiler that it has started


if __name__ == "__main__":
    main()
