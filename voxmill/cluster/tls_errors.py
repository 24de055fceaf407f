"""On import, makes Tornado clear OpenSSL's error queue whenever a TLS stream is closed.

After a write to a closed peer, Python 3.15.1's ssl module leaves EPIPE in the thread's error
queue. The next read on any other connection then raises BrokenPipeError, and the scheduler drops a
healthy worker. deploy/make-certificates.sh inlines this file, so it must not import voxmill.
"""

import contextlib
import ssl
from collections.abc import Callable

from tornado.iostream import SSLIOStream


# The original is bound as a default, because Dask may execute a preload twice in one namespace.
def close_and_clear_errors(
    stream: SSLIOStream, close: Callable[[SSLIOStream], None] = SSLIOStream.close_fd
) -> None:
    # A rejected cipher list is a way to reach ERR_clear_error, which ssl does not expose.
    with contextlib.suppress(ssl.SSLError):
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).set_ciphers("none")
    close(stream)


if SSLIOStream.close_fd.__name__ != close_and_clear_errors.__name__:
    SSLIOStream.close_fd = close_and_clear_errors  # type: ignore[assignment, method-assign]
