"""A float32 tensor that is computed only if somebody reads it."""

from typing import Any

import torch

from ..private_names import tree_leaves, tree_map_only


class LazyTensor(torch.Tensor):
    """Has a shape and dtype but no storage. Any operation gets `materialize()` in its place."""

    write_error = "This tensor is read-only."

    @staticmethod
    def __new__(cls: Any, shape: tuple[int, ...], *details: Any) -> Any:
        of_tensor = details and isinstance(details[0], torch.nn.Parameter)
        device = details[0].device if of_tensor else torch.device("cpu")
        return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=torch.float32, device=device)

    def __init__(self, shape: tuple[int, ...], *details: Any) -> None:
        self.details = details

    def materialize(self) -> torch.Tensor:
        raise NotImplementedError

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"{type(self).__name__}(shape={tuple(self.shape)})"

    def numpy(self, **options: Any) -> Any:
        return self.materialize().numpy(**options)

    def tolist(self) -> list[Any]:
        return self.materialize().tolist()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__setitem__ and isinstance(args[0], cls):
            raise RuntimeError(cls.write_error)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.ops.aten.detach.default:
            # `.data` must stay read-only too, or a write to it would be lost.
            return cls(args[0].shape, *args[0].details)
        if func._schema.is_mutable and any(isinstance(arg, cls) for arg in tree_leaves(args[0])):
            raise RuntimeError(cls.write_error)
        args, kwargs = tree_map_only(LazyTensor, lambda lazy: lazy.materialize(), (args, kwargs))
        return func(*args, **(kwargs or {}))
