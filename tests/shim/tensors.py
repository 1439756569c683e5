"""CPU tensors that are as strict as a GPU's: they neither mix with host data nor become arrays."""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

# Waits for the GPU, as the host would have made them.
round_trips = 0

_READS_BACK = {"cpu", "item", "tolist", "__int__", "__float__", "__bool__", "__index__", "nonzero"}
# These may be given tensors from anywhere.
_CROSSES = {"copy_", "__setitem__", "backward", "__set__"}


class OnGpu(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        global round_trips
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert a cuda tensor to numpy. Use gpu.download().")
        if name == "__get__" and function.__self__ is torch.Tensor.is_cuda:
            return True
        given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        with torch._C.DisableTorchFunctionSubclass():
            crosses = name in _CROSSES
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
            round_trips += name in _READS_BACK
            if name == "cpu" or (name == "to" and "cpu" in map(_place, (*args, *kwargs.values()))):
                return result.as_subclass(torch.Tensor).clone()
            if name in _CROSSES or (name == "__get__" and function.__self__ is torch.Tensor.grad):
                return result
            return tree_map_only(torch.Tensor, cls._adopt, result)

    @classmethod
    def _adopt(cls, tensor):
        return tensor if type(tensor) is cls else tensor.as_subclass(cls)


def _is_list_of_indices(index):
    return getattr(index, "ndim", 0) > 0


def _place(argument):
    return str(argument) if isinstance(argument, str | torch.device) else None


class OnGpu0(OnGpu):
    pass


class OnGpu1(OnGpu):
    pass
