"""Tensors that PyTorch takes for those of another device, and whose memory is the host's."""

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "standin"
_SET = torch.ops.aten.set_.source_Storage_storage_offset
_storage_at = torch._C._construct_storage_from_data_pointer
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


class _DeviceModule:
    """What `torch.cuda` is to a GPU. It shares the host's generator, so both draw alike."""

    is_initialized = is_available = staticmethod(lambda: True)
    _is_in_bad_fork = staticmethod(lambda: False)
    current_device = staticmethod(lambda: 0)
    device_count = staticmethod(lambda: 1)
    manual_seed_all = staticmethod(lambda seed: None)
    get_rng_state = staticmethod(lambda device=None: torch.get_rng_state())
    set_rng_state = staticmethod(lambda state, device=None: torch.set_rng_state(state))
    get_amp_supported_dtype = staticmethod(lambda: [torch.float16, torch.bfloat16])


_setup_privateuseone_for_python_backend(NAME, _DeviceModule())
DEVICE = torch.device(NAME, 0)


def is_on_device(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def host_view(tensor):
    """The same memory as a CPU tensor."""
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage().host, *layout)


def set_storage_(tensor, storage, *layout):
    """`Tensor.set_`, where `storage` may be a slice of another."""
    if not hasattr(storage, "host"):
        storage.host = _storage_at(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    return _SET.redispatch(_CPU_KERNEL, tensor, storage, *layout)


def device_view(host, storages=(), tensor=None):
    """The same memory as a device tensor, in one of `storages` if that holds it."""
    memory = host.untyped_storage()
    place = memory.data_ptr(), memory.nbytes()
    alike = (s for s in storages if s.host is memory and (s.data_ptr(), s.nbytes()) == place)
    if (storage := next(alike, None)) is None:
        storage = _storage_at(place[0], DEVICE, place[1])
        storage.host = memory
    if tensor is None:
        tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    return set_storage_(tensor, storage, host.storage_offset(), host.shape, host.stride())
