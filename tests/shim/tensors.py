"""CPU tensors that are as strict as a GPU's: they neither mix with host data nor become arrays.

Each call that would block the host is noted in `streams.waits`. A call that is not known to be
asynchronous counts as one, so a test cannot miss a wait by not having thought of it.
"""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.shim import streams

# These read no values.
_DESCRIBES = """__get__ __set__ __len__ dim size stride numel element_size data_ptr is_contiguous
    is_floating_point is_inference is_set_to untyped_storage detach view view_as unbind split narrow
    __iter__ as_tensor t requires_grad_ __hash__"""
# These queue work whose size follows from the shapes alone, unless `_blocks` finds otherwise.
_QUEUES = """__getitem__ __setitem__ copy_ to clone contiguous reshape long int float double zero_
    fill_ arange cumsum cumsum_ diff sum cat stack searchsorted sort argsort index_select index_add_
    index_copy_ index_fill_ scatter_ take add sub mul remainder __rshift__ floor_divide_ eq ne ge gt
    lt le __eq__ __invert__ clamp clip square isfinite empty_like new_empty repeat_interleave"""
_DESCRIBES, _QUEUES = set(_DESCRIBES.split()), set(_QUEUES.split())
# These may be given tensors from anywhere.
_CROSSES = {"copy_", "__setitem__", "backward", "__set__"}


class OnGpu(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert a cuda tensor to numpy. Use gpu.download().")
        if name == "__get__" and function.__self__ is torch.Tensor.is_cuda:
            return True
        given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        with torch._C.DisableTorchFunctionSubclass():
            crosses, indices = name in _CROSSES, []
            if name in ("__getitem__", "__setitem__"):
                indices = [leaf for leaf in tree_leaves(args[1]) if _is_list_of_indices(leaf)]
                # Only a slice takes values from elsewhere.
                crosses = not indices
                # Host indices may pick from a GPU, but not the reverse.
                on_gpu = [each for each in indices if isinstance(each, OnGpu)]
                given = [args[0], *on_gpu, *filter(torch.is_tensor, args[2:])]
            places = {type(each) for each in given if each.dim() or isinstance(each, OnGpu)}
            if len(places) > 1 and not crosses:
                raise RuntimeError(f"{name}: expected all tensors to be on the same device.")
            result = function(*args, **kwargs)
            leaves = name == "cpu" or (
                name == "to" and "cpu" in map(_place, (*args, *kwargs.values()))
            )
            if name not in _DESCRIBES:
                _note_uses(name, args, kwargs, given)
                if leaves or _blocks(name, args, kwargs, given, indices):
                    streams.wait(name)
            if leaves:
                return result.as_subclass(torch.Tensor).clone()
            if name in _CROSSES or (name == "__get__" and function.__self__ is torch.Tensor.grad):
                return result
            return tree_map_only(torch.Tensor, cls._adopt, result)

    @classmethod
    def _adopt(cls, tensor):
        if type(tensor) is cls:
            return tensor
        streams.made(tensor)
        return tensor.as_subclass(cls)


def _note_uses(name, args, kwargs, given):
    in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    written = args[0] if in_place else kwargs.get("out")
    for tensor in given:
        if isinstance(tensor, OnGpu):
            streams.use(tensor, writes=tensor is written)


def _blocks(name, args, kwargs, given, indices):
    if name in ("__getitem__", "__setitem__"):
        parts = args[1] if isinstance(args[1], tuple) else (args[1],)
        # A list is uploaded, a mask is counted, and a lone number on the GPU is read.
        if any(
            isinstance(part, list) or (getattr(part, "ndim", 1) == 0 and torch.is_tensor(part))
            for part in parts
        ):
            return True
        if any(not isinstance(each, OnGpu) or each.dtype == torch.bool for each in indices):
            return True
        if name == "__setitem__" and indices and not isinstance(args[2], OnGpu):
            return True
    if name == "repeat_interleave":
        return "output_size" not in kwargs and len(given) > 1
    if name in ("copy_", "__setitem__"):
        return not all(isinstance(each, OnGpu) for each in given)
    return name not in _QUEUES


def _is_list_of_indices(index):
    return getattr(index, "ndim", 0) > 0


def _place(argument):
    return str(argument) if isinstance(argument, str | torch.device) else None


class OnGpu0(OnGpu):
    pass


class OnGpu1(OnGpu):
    pass
