"""A stand-in for an accelerator: torch's spare device type, whose memory is the host's.

As on a real one, its tensors mix with no other device's, and numpy cannot read them. As on Apple's,
there is no float64. Addresses are real, so Triton's interpreter can follow them.
"""

import functools
import types
from collections import Counter

import torch

aten = torch.ops.aten
TYPE = "privateuseone"
# What the device has been asked to do, by the name of the operation.
calls = Counter()

_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_ONLY_METADATA = ["as_strided", "view", "_reshape_alias", "unfold", "view_as_real"]
_TAKE_HOST_INDICES = {aten.index.Tensor, aten._index_put_impl_.default}


def _storage(tensor, device):
    own = tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(own.data_ptr(), device, own.nbytes())
    alias.owner = own
    return alias, tensor.storage_offset(), tensor.shape, tensor.stride()


def _on_device(tensor):
    if tensor.dtype == torch.float64:
        raise TypeError("The stand-in device has no float64.")
    device = torch.device(TYPE, 0)
    empty = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    return _set(empty, *_storage(tensor, device))


def _set(tensor, storage, offset=0, size=None, stride=()):
    size = [storage.nbytes() // tensor.itemsize] if size is None else size
    aten.set_.source_Storage_storage_offset.redispatch(_CPU, tensor, storage, offset, size, stride)
    return tensor


def _on_host(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if isinstance(value, torch.Tensor) and value.device.type == TYPE:
        empty = torch.empty(0, dtype=value.dtype, device="cpu")
        return empty.set_(*_storage(value, torch.device("cpu")))
    return value


@functools.cache
def _takes_tensors(operation):
    return [isinstance(each.type, torch.TensorType) for each in operation._schema.arguments]


def _mapped(function, value):
    if isinstance(value, list | tuple):
        return tuple(_mapped(function, each) for each in value)
    return function(value)


def _compute(operation, *args, **kwargs):
    calls[operation._schema.name.removeprefix("aten::")] += 1
    originals, devices = {}, set()

    def to_host(value):
        host = _on_host(value)
        if isinstance(value, torch.Tensor):
            originals[id(host)] = value
            is_index = operation in _TAKE_HOST_INDICES and any(value is each for each in args[1])
            if not value.is_cpu or (value.dim() and not is_index):
                devices.add(value.device)
        return host

    def back(value):
        if not isinstance(value, torch.Tensor):
            return value
        return originals[id(value)] if id(value) in originals else _on_device(value)

    # torch has unwrapped the numbers that stood for tensors.
    host_args = [
        torch.tensor(each, device="cpu")
        if is_tensor and not torch.is_tensor(each)
        else _mapped(to_host, each)
        for each, is_tensor in zip(args, _takes_tensors(operation), strict=False)
    ]
    host_kwargs = {name: _mapped(to_host, each) for name, each in kwargs.items()}
    if len(devices) > 1:
        raise RuntimeError(f"{operation} was given tensors on {devices}.")
    if "out" in kwargs and not (out := kwargs["out"]).numel():
        host_kwargs["out"] = torch.empty(0, dtype=out.dtype, device="cpu")
        return _set(out, *_storage(operation(*host_args, **host_kwargs), out.device))
    return _mapped(back, operation(*host_args, **host_kwargs))


def _resize(tensor, size, memory_format=None):
    if tensor.shape == tuple(size):
        return tensor
    return _set(tensor, *_storage(_on_host(tensor).clone().resize_(size), tensor.device))


def _copy(destination, source, non_blocking=False):
    calls["copy to the host" if destination.is_cpu else "copy_"] += 1
    _on_host(destination).copy_(_on_host(source))
    return destination


class _Guard(torch._C._acc.DeviceGuard):
    def type_(self):
        return torch._C._autograd.DeviceType.PrivateUse1


@functools.cache
def _register():
    module = types.ModuleType(TYPE)
    module.is_available = module._is_in_bad_fork = lambda: False
    module.current_device, module.get_amp_supported_dtype = lambda: 0, lambda: [torch.float16]
    module.manual_seed_all = lambda seed: None
    torch._register_device_module(TYPE, module)
    torch._C._acc.register_python_privateuseone_device_guard(guard := _Guard())
    everything, library = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    everything.fallback(_compute, "PrivateUse1")
    kernels = {"copy_": _copy, "resize_": _resize, "set_.source_Storage": _set}
    kernels["set_.source_Storage_storage_offset"] = _set
    for name in _ONLY_METADATA:
        kernels[name] = functools.partial(getattr(aten, name).default.redispatch, _CPU)
    # torch would otherwise compose these of an `empty` and a variant with `out`.
    for name in torch._C._dispatch_get_all_op_names():
        is_composed = torch._C._dispatch_has_kernel_for_dispatch_key(
            name, "CompositeExplicitAutogradNonFunctional"
        )
        on_cpu = torch._C._dispatch_has_kernel_for_dispatch_key(name, "CPU")
        if name.startswith("aten::") and (is_composed and on_cpu or name == "aten::convolution"):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            operation = getattr(getattr(aten, packet), overload or "default")
            kernels[name.removeprefix("aten::")] = functools.partial(_compute, operation)
    for name, kernel in kernels.items():
        library.impl(name, kernel, "PrivateUse1")
    return guard, everything, library


def device():
    _register()
    return torch.device(TYPE, 0)
