"""Checks every interpreted load, store and atomic against the tensor that its pointer came from, and logs it.

A pointer carries its tensor's number in its top 16 bits, which no address uses. Arithmetic keeps the
number, so running from one tensor into its neighbour is caught too. An overrun that stays inside the
tensor is not: the comparison of values has to see that.
"""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from triton.runtime import interpreter

from ..bridge.features import around
from . import accesses

native = interpreter._interpreter
TAG_SHIFT = 48
ADDRESS_MASK = np.uint64((1 << TAG_SHIFT) - 1)


class OutOfBounds(Exception):
    def __init__(self, message: str, argument: str) -> None:
        super().__init__(message)
        self.argument = argument


class Region:
    """A view may reach all of the memory that it is a view of. SGLang's kernels do so on purpose."""

    def __init__(self, tag: int, tensor: torch.Tensor, name: str) -> None:
        self.storage, self.name, self.shape = tensor.untyped_storage(), name, tensor.shape
        self.address = self.storage.data_ptr()
        self.start = tag + self.address
        self.end = self.start + self.storage.nbytes()
        self._bytes: NDArray[np.uint8] | None = None
        # How many of the launch's reads are in its log.
        self.reads = 0

    def indices(self, pointers: NDArray[np.uint64], width: int) -> NDArray[np.int64]:
        return (pointers - np.uint64(self.start)).view(np.int64) >> (width.bit_length() - 1)

    def elements(self, dtype: np.dtype[Any]) -> NDArray[Any]:
        if self._bytes is None:
            # Unlike Tensor.numpy(), this leaves the storage resizable.
            layout = {
                "data": (self.storage.data_ptr(), False),
                "shape": (self.end - self.start,),
                "typestr": "|u1",
            }
            self._bytes = np.asarray(SimpleNamespace(__array_interface__=layout | {"version": 3}))
        return self._bytes[: len(self._bytes) // dtype.itemsize * dtype.itemsize].view(dtype)


_regions: list[Region] = []
_names: dict[int, str] = {}
# Tensors whose address was taken since the last launch. A kernel may get them through a pointer table.
_addressed: dict[int, torch.Tensor] = {}
_table_tags: dict[int, int] = {}
# Results of loads that are still good, and where the memory that they came from starts.
unwritten_reads: dict[Any, Any] = {}
_read_memory: set[int] = set()
_address_of = torch.Tensor.data_ptr


def begin_launch(arguments: dict[str, Any]) -> None:
    _names.update(
        {_address_of(value): name for name, value in arguments.items() if isinstance(value, torch.Tensor)}
    )


def end_launch() -> None:
    for table in (_regions, _table_tags, _names, _addressed, unwritten_reads, _read_memory):
        table.clear()
    accesses.log.clear()
    accesses.written.clear()


def _tagged(tensor: torch.Tensor, name: str) -> int:
    tag = len(_regions) + 1 << TAG_SHIFT
    _regions.append(Region(tag, tensor, name))
    return tag + _address_of(tensor)


def _region_of(low: int, high: int, width: int, verb: str) -> Region:
    """The region that holds the elements at both of these tagged addresses."""
    number = (high >> TAG_SHIFT) - 1
    if not 0 <= number < len(_regions):
        raise OutOfBounds(f"{verb} through a pointer that belongs to no tensor", "a wild pointer")
    region = _regions[number]
    if low < region.start or high + width > region.end:
        element = ((low if low < region.start else high) - region.start) // width
        size = (region.end - region.start) // width
        message = (
            f"{verb} element {element} of {region.name}, which spans {size} (shape {list(region.shape)})"
        )
        raise OutOfBounds(message, region.name)
    if verb != "reads" and region.address in _read_memory:
        unwritten_reads.clear()
        _read_memory.clear()
    return region


def remember_read(key: Any, result: Any, access: accesses.Access) -> None:
    """Until the launch ends, or writes to that memory through any of its arguments."""
    unwritten_reads[key] = result, access
    _read_memory.add(access.region.address)


def touch(active: Any, width: int, verb: accesses.Verb, stored: Any = None, order: str = "RELAXED") -> Region:
    """Checks an access through these pointers, and logs it. Call it before a store has happened."""
    if active.size == 1:
        low = high = active.item()
    else:
        low, high = int(active.min()), int(active.max())
    region, changes = _region_of(low, high, width, verb), None
    if stored is not None:
        bits = np.dtype(f"u{width}")
        changes = region.elements(bits)[region.indices(active, width)] != stored.view(bits)
    accesses.note(verb, region, active, width, changes, order)
    return region


def checked(
    pointers: Any, mask: Any, width: int, verb: accesses.Verb, values: Any = None, order: str = "RELAXED"
) -> Any:
    """Touches the lanes that the mask leaves, and returns the addresses of all."""
    mask = mask.astype(np.bool_, copy=False)
    if (active := pointers[mask]).size:
        touch(active, width, verb, None if values is None else values[mask], order)
    return pointers & ADDRESS_MASK


class _CheckedMemory:
    """Stands where the interpreter looks for its native memory operations."""

    def __getattr__(self, name: str) -> Any:
        return getattr(native, name)

    def load(self, pointers: Any, mask: Any, other: Any, dtype: Any) -> Any:
        return native.load(checked(pointers, mask, dtype.itemsize, "reads"), mask, other, dtype)

    def store(self, pointers: Any, values: Any, mask: Any) -> Any:
        return native.store(checked(pointers, mask, values.itemsize, "writes", values), values, mask)


def _checked_atomic(pointers: Any, values: Any, mask: Any, order: Any, scope: Any) -> Any:
    # A sum of floats is nobody's signal, whatever order it asks for.
    ordering = order.name if pointers.get_element_ty().is_int() else "RELAXED"
    # Within a block's scope it is atomic among one program's lanes. To other programs it is a plain store.
    verb: accesses.Verb = "writes" if scope.name == "CTA" else "updates"
    addresses = checked(pointers.data, mask, values.data.itemsize, verb, order=ordering)
    return interpreter.TensorHandle(addresses, pointers.dtype)


def _table_pointer(address: int) -> int:
    if address not in _table_tags and address in _addressed:
        _table_tags[address] = _tagged(_addressed[address], "a tensor from the pointer table")
    return _table_tags.get(address, address)


def install() -> None:
    stock_convert = interpreter._implicit_cvt
    stock_to_pointer = interpreter.InterpreterBuilder.create_int_to_ptr

    def convert(argument: Any) -> Any:
        converted = stock_convert(argument)
        if isinstance(argument, torch.Tensor):
            converted.handle.data[0] = _tagged(argument, _names.get(_address_of(argument), "an argument"))
        return converted

    def to_pointer(builder: Any, source: Any, target: Any) -> Any:
        result = stock_to_pointer(builder, source, target)
        pointers = [_table_pointer(address) for address in result.data.ravel().tolist()]
        result.data = np.array(pointers, dtype=np.uint64).reshape(result.data.shape)
        return result

    def data_ptr(tensor: torch.Tensor) -> int:
        address = _address_of(tensor)
        _addressed[address] = tensor
        return address

    @around(interpreter.InterpreterBuilder, "create_atomic_rmw")
    def update(
        stock: Any, builder: Any, operation: Any, pointers: Any, values: Any, mask: Any, *how: Any
    ) -> Any:
        return stock(
            builder, operation, _checked_atomic(pointers, values, mask.data, *how), values, mask, *how
        )

    @around(interpreter.InterpreterBuilder, "create_atomic_cas")
    def swap(stock: Any, builder: Any, pointers: Any, compared: Any, values: Any, *how: Any) -> Any:
        every_lane = np.ones(pointers.data.shape, np.bool_)
        return stock(builder, _checked_atomic(pointers, values, every_lane, *how), compared, values, *how)

    interpreter._implicit_cvt = convert
    interpreter.InterpreterBuilder.create_int_to_ptr = to_pointer
    interpreter._interpreter = _CheckedMemory()
    torch.Tensor.data_ptr = data_ptr  # type: ignore[method-assign, assignment]
