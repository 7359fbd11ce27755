"""Keeps the event loop responsive during work whose time is linear in the size of its input."""

import asyncio
from collections.abc import Callable

MAX_INLINE_BYTES = 128 << 10
"""At worst, parsing or rendering this much JSON takes about 20 ms."""


async def offload_if_large[*Arguments, Result](
    size_bytes: int, function: Callable[[*Arguments], Result], *args: *Arguments
) -> Result:
    """Call `function`, in a thread if `size_bytes` is large.

    The event loop then runs between the thread's bytecodes, though not during one native call.
    """
    if size_bytes <= MAX_INLINE_BYTES:
        return function(*args)
    return await asyncio.to_thread(function, *args)
