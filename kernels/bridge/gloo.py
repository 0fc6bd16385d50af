"""Makes the gloo groups of a process share one device.

Each device has a thread that wakes 100 times a second, and a rank has about 20 groups. With a few idle ranks,
those threads would take a seventh of two cores.
"""

import functools
import os
from typing import Any

import torch.distributed

from .features import around

_Group: Any = torch.distributed.ProcessGroupGloo


@functools.cache
def _device_of(process_id: int) -> Any:
    """A fork has its parent's device without the thread, and so needs its own."""
    return _Group.create_device(interface=os.environ["GLOO_SOCKET_IFNAME"])


def share_one_device() -> None:
    @around(_Group, "__init__")
    def init(stock: Any, self: Any, *place: Any, **given: Any) -> None:
        """The options are private to torch, so any other kind of call is left as it is."""
        options: Any = getattr(_Group, "_Options", object)()
        if hasattr(options, "_devices") and {name for name in given if given[name]} == {"timeout"}:
            options._devices, options._timeout = [_device_of(os.getpid())], given["timeout"]
            stock(self, *place, options)
        else:
            stock(self, *place, **given)
