"""PyTorch's tensors travel as arrays do: as private copies, unless they are in shared memory.

PyTorch's own pickle has the whole storage under each view, and what it registers with `multiprocessing` moves every
tensor into shared memory. Here a plain tensor is a layout over a span of bytes. Any other kind, such as a sparse one,
reduces itself to plain tensors and storages.
"""

from __future__ import annotations

import bisect
import contextlib
import ctypes
import functools
import os
import pickle
import sys
import weakref
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

from .._channel import files
from .._channel.files import FileRange
from .._channel.mapping import Mapping
from .._channel.segment import LINUX
from . import arrays, copies
from .arrays import Arrays, CallerArrays, WorkerArrays

_WIDEST = 16  # bytes of an element
_SMALL = 1024

_in_use: weakref.WeakValueDictionary[tuple[int, int, int], Mapping] = weakref.WeakValueDictionary()
"""The shared storages that jobs are using, by the device, inode and offset of their memory."""


def is_torchs(cls: type) -> bool:
    torch = sys.modules.get("torch")
    if torch is None or not hasattr(torch, "TypedStorage"):  # It may be half imported.
        return False
    return issubclass(cls, torch.Tensor) or cls is torch.UntypedStorage or cls is torch.TypedStorage


def is_storage(obj: Any) -> bool:
    return type(obj).__name__ == "UntypedStorage" and is_torchs(type(obj))


def goes_by_reference(obj: Any) -> bool:
    """Whether it is a tensor whose memory a job would have in common with the caller."""
    torch = sys.modules.get("torch")
    if torch is None or not issubclass(type(obj), torch.Tensor) or not _is_strided(obj):
        return False
    return _file_under(obj.untyped_storage()) is not None


class _Span:
    """Bytes of a storage that a pickle has, and the tensors that lie in them."""

    __slots__ = ("end", "origin", "start", "tensors")

    def __init__(self, start: int, end: int, tensors: list[Any], origin: int | None) -> None:
        self.start, self.end, self.tensors = start, end, tensors
        self.origin = origin
        """Where the copy begins. `None` for one tensor that went without the bytes between its elements."""


class Tensors(dict[tuple[int, int], list[_Span]]):
    """Reduces the tensors of one pickle. For the address and size of each storage, it has the spans in order."""

    def reduce(self, obj: Any, end: Arrays, pins: list[Any]) -> Any:
        """For an object whose class `is_torchs`."""
        return _reduce(obj, lambda tensor, storage: self._place(tensor, storage, end, pins))

    def _place(self, tensor: Any, storage: Any, end: Arrays, pins: list[Any]) -> tuple[Any, ...]:
        if storage.is_shared() and (reference := _refer(tensor, storage, end, pins)):
            return reference
        if not storage.resizable() and (chunk := _chunk_under(storage)) is not None:
            return _over_array, (chunk, *_layout(tensor))
        return self._copy(tensor, storage)

    def _copy(self, tensor: Any, storage: Any) -> tuple[Any, ...]:
        """A view takes only its own bytes with it. Views that overlap arrive in one storage, as they were."""
        start, size = tensor.storage_offset() * tensor.element_size(), tensor.nbytes
        end = start + (size if tensor.is_contiguous() else _reach(tensor))
        if end > (capacity := storage.nbytes()):
            raise pickle.PicklingError("the tensor is larger than its storage")
        spans = self.setdefault((storage.data_ptr(), capacity), [])
        first = last = bisect.bisect_right(spans, start, key=lambda span: span.end) if spans else 0
        while last < len(spans) and spans[last].start < end:
            last += 1
        if not (met := spans[first:last]):
            spans.insert(first, _Span(start, end, [tensor], None if end - start > size else start))
            if end - start > size:
                tensor = tensor.detach().clone()
                storage, start, end = tensor.untyped_storage(), 0, size
            return _over_copy, (_bytes_of(storage, start, end), *_layout(tensor, start))
        span = met[0]
        fits = span.start <= start and end <= span.end
        if fits and span.origin is not None and not span.origin % tensor.element_size():
            span.tensors.append(tensor)
            return _beside, (span.tensors[0], *_layout(tensor, span.origin))
        earlier = [each for span in met for each in span.tensors]
        start, end = min(start, span.start), max(end, met[-1].end)
        # With a margin, a long series of sliding windows is sent again only a few times.
        margin = (end - start) // 2 if len(earlier) > 1 else 0
        start = max(start - margin, spans[first - 1].end if first else 0)
        end = min(end + margin, spans[last].start if last < len(spans) else capacity)
        origin = start - start % _WIDEST
        spans[first:last] = [_Span(start, end, [*earlier, tensor], origin)]
        moved = [(each, _layout(each, origin)) for each in earlier]
        return _gather, (_bytes_of(storage, origin, end), moved, *_layout(tensor, origin))


def reduce_over_storage(obj: Any) -> Any:
    """For `share`, which replaces the storage."""
    return _reduce(obj, lambda tensor, storage: (_lay, (storage, *_layout(tensor))))


def _reduce(obj: Any, place: Callable[[Any, Any], tuple[Any, ...]]) -> Any:
    """`place` reduces the data of a plain tensor, given that and its storage."""
    torch, cls = sys.modules["torch"], type(obj)
    if cls is not torch.Tensor and cls is not torch.nn.Parameter:
        return _reduce_subclass(obj) if issubclass(cls, torch.Tensor) else _reduce_storage(obj)
    if not _is_strided(obj) or obj.is_conj() or obj.is_neg() or obj._backward_hooks:  # noqa: SLF001
        return (_to_mkldnn, (obj.to_dense(),)) if obj.is_mkldnn else NotImplemented
    data = place(obj, obj.untyped_storage()) if obj.numel() else (_empty, _layout(obj)[:2])
    grad = obj.grad if obj.is_leaf else None
    if cls is torch.Tensor and not (obj.requires_grad or obj.__dict__) and grad is None:
        return data
    return _with_class, (cls, obj.requires_grad, *data), (grad, obj.__dict__), None, None, _set_state


def _reduce_subclass(obj: Any) -> Any:
    """Its own reduction, but over a plain tensor and not a whole storage."""
    torch, reduction = sys.modules["torch"], obj.__reduce_ex__(4)
    if type(obj).__torch_dispatch__ is torch.Tensor.__torch_dispatch__ and _is_strided(obj):
        match reduction:
            case rebuild, (_, cls, _, state) if rebuild.__name__ == "_rebuild_from_type_v2":
                return rebuild, (_same, cls, (torch.Tensor.as_subclass(obj, torch.Tensor),), state)
    return reduction


def _refer(tensor: Any, storage: Any, end: Arrays, pins: list[Any]) -> tuple[Any, ...] | None:
    """`None` sends a copy."""
    if isinstance(end, CallerArrays) and not LINUX:
        return _refer_by_name(tensor, storage)
    if type(end) is Arrays or (file := _file_under(storage)) is None:
        return None
    key, copy = (file.device, file.inode, file.offset), None
    if not isinstance(end, WorkerArrays):
        if (mapping := _in_use.get(key)) is None:
            mapping = _in_use[key] = Mapping(storage.data_ptr(), file.size, file, storage)
            pins.append(arrays.ANOTHER_FILE)
        pins.append(mapping)
    elif key not in end.borrowed:  # The caller may not have it, and this worker may be gone by then.
        copy = tensor.detach().clone()
    return _over_shared, (end.key, tuple(file), copy, *_layout(tensor))


def _is_strided(tensor: Any) -> bool:
    strided = tensor.is_cpu and tensor.layout is sys.modules["torch"].strided
    return strided and not (tensor.is_nested or tensor.is_quantized)


def _reach(tensor: Any) -> int:
    """The bytes from the start of its first element to the end of its last."""
    steps = sum((count - 1) * stride for count, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return int((steps + 1) * tensor.element_size())


def _layout(tensor: Any, start: int = 0) -> tuple[Any, ...]:
    """How it lies in the bytes of its storage that begin at `start`."""
    offset = tensor.storage_offset() - start // tensor.element_size()
    return str(tensor.dtype), tuple(tensor.shape), tensor.stride(), offset


def _bytes_of(storage: Any, start: int, end: int) -> Any:
    """An array takes the quickest way, but PyTorch also works without NumPy."""
    if end - start <= _SMALL:
        return ctypes.string_at(storage.data_ptr() + start, end - start)
    span = copies.Private(storage.data_ptr() + start, end - start, None, storage)
    numpy = sys.modules.get("numpy")
    return numpy.asarray(span) if numpy else bytes((ctypes.c_char * span.size).from_address(span.address))


def _reduce_storage(storage: Any) -> Any:
    torch = sys.modules["torch"]
    if type(storage) is torch.TypedStorage:
        return _typed_storage, (storage._untyped_storage, storage.dtype)  # noqa: SLF001
    if storage.device.type != "cpu":
        return NotImplemented
    return _storage_of, (_lay(storage, "torch.uint8", (storage.nbytes(),), (1,), 0),)


def _chunk_under(storage: Any) -> Any:
    """The shared array of which `torch.from_numpy` has made it, if any."""
    return arrays.chunk_at(storage.data_ptr(), storage.nbytes())


def _file_under(storage: Any) -> FileRange | None:
    """`None` for private memory. PyTorch also calls a private mapping of a file shared."""
    if not (LINUX and storage.is_shared() and (size := storage.nbytes())):
        return None
    with contextlib.suppress(RuntimeError, OSError):  # Only `share_memory_` keeps a descriptor.
        status, pid = os.fstat(fd := storage._get_shared_fd()), os.getpid()  # noqa: SLF001
        return FileRange(f"/proc/{pid}/fd/{fd}", status.st_dev, status.st_ino, 0, size, pid)
    area = files.shared_area_at(storage.data_ptr())
    if area and (file := area.file_range(size)) is None:
        raise pickle.PicklingError(f"the file under a shared tensor is gone: {area.path}")
    return area and file


def _refer_by_name(tensor: Any, storage: Any) -> tuple[Any, ...]:
    """Without `/proc`, PyTorch's own way is the only one."""
    rebuild, arguments = ForkingPickler._extra_reducers[type(storage)](storage)  # type: ignore[attr-defined]  # noqa: SLF001
    return _over_rebuilt, (rebuild, arguments, *_layout(tensor))


# What the pickles call. Checkpoints hold copies, so those functions must keep their names and parameters.


def _torch() -> Any:
    return sys.modules.get("torch") or __import__("torch")


@functools.cache
def _dtype(name: str) -> Any:
    return getattr(_torch(), name.removeprefix("torch."))


def _empty(dtype: str, shape: tuple[int, ...]) -> Any:
    return _torch().empty(shape, dtype=_dtype(dtype), device="cpu")


def _lay(storage: Any, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Any:
    return _empty(dtype, (0,)).set_(storage, offset, shape, strides)


def _over_array(data: Any, dtype: str, *layout: Any) -> Any:
    return _lay(_torch().frombuffer(data, dtype=_torch().uint8).untyped_storage(), dtype, *layout)


def _over_copy(data: Any, dtype: str, *layout: Any) -> Any:
    torch, kind = _torch(), _dtype(dtype)
    if type(data) is bytes:
        flat = torch.empty(len(data) // kind.itemsize, dtype=kind, device="cpu")
        ctypes.memmove(flat.data_ptr(), data, len(data))
    else:
        flat = torch.frombuffer(data, dtype=kind)
    return flat if layout == ((flat.numel(),), (1,), 0) else flat.as_strided_(*layout)


def _beside(other: Any, *layout: Any) -> Any:
    return _lay(other.untyped_storage(), *layout)


def _gather(data: Any, earlier: list[tuple[Any, Any]], *layout: Any) -> Any:
    """Move the tensors that have been loaded already into the storage of this one."""
    storage = _over_copy(data, "torch.uint8", (len(data),), (1,), 0).untyped_storage()
    for tensor, own in earlier:
        tensor.data = _lay(storage, *own)
    return _lay(storage, *layout)


def _over_shared(pool: int, place: tuple[Any, ...], copy: Any, dtype: str, *layout: Any) -> Any:
    file, end = FileRange(*place), arrays.end_of(pool)
    mapping = _in_use.get(key := (file.device, file.inode, file.offset))
    if mapping is None and copy is not None:
        return copy
    if mapping is None:
        fd = file.open(os.O_RDWR)
        try:
            whole = _torch().UntypedStorage._new_shared_fd_cpu(fd, file.offset + file.size)  # noqa: SLF001
        finally:
            os.close(fd)
        storage = whole[file.offset :] if file.offset else whole
        mapping = _in_use[key] = Mapping(storage.data_ptr(), file.size, file, storage)
    if isinstance(end, WorkerArrays):
        end.borrowed[key] = mapping
    return _lay(mapping.keep, dtype, *layout)


def _over_rebuilt(rebuild: Any, arguments: tuple[Any, ...], *layout: Any) -> Any:
    return _lay(rebuild(*arguments), *layout)


def _with_class(cls: Any, requires_grad: bool, make: Any, arguments: tuple[Any, ...]) -> Any:
    tensor = make(*arguments)
    return tensor.requires_grad_(requires_grad) if cls is type(tensor) else cls(tensor, requires_grad)


def _set_state(tensor: Any, state: tuple[Any, dict[str, Any]]) -> None:
    tensor.grad = state[0]
    vars(tensor).update(state[1])


def _same(tensor: Any) -> Any:
    return tensor


def _to_mkldnn(dense: Any) -> Any:
    return dense.to_mkldnn()


def _storage_of(tensor: Any) -> Any:
    return tensor.untyped_storage()


def _typed_storage(storage: Any, dtype: Any) -> Any:
    return _torch().TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)
