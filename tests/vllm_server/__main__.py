import os
import sys
import threading
from contextlib import suppress

from .server import serve

if __name__ == "__main__":
    with serve(sys.argv[1:], os.environ) as server, suppress(KeyboardInterrupt):
        print(server.url, flush=True)
        threading.Event().wait()
