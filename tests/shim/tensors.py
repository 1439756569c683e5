"""CPU tensors that are as strict as a card's: they neither mix with host data nor become arrays."""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

# Waits for the card, as the host would have made them.
round_trips = 0

_READS_BACK = {"cpu", "item", "tolist", "__int__", "__float__", "__bool__", "__index__", "nonzero"}
# These may be given tensors from anywhere.
_CROSSES = {"copy_", "__setitem__", "backward", "__set__"}


class OnCard(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        global round_trips
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert a cuda tensor to numpy. Use card.download().")
        if name == "__get__" and function.__self__ is torch.Tensor.is_cuda:
            return True
        given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        with torch._C.DisableTorchFunctionSubclass():
            if name == "__getitem__":  # host indices may pick from a card, but not the reverse
                given = [given[0], *(each for each in given if isinstance(each, OnCard))]
            places = {type(each) for each in given if each.dim() or isinstance(each, OnCard)}
            if len(places) > 1 and name not in _CROSSES:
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


def _place(argument):
    return str(argument) if isinstance(argument, str | torch.device) else None


class OnCard0(OnCard):
    pass


class OnCard1(OnCard):
    pass
