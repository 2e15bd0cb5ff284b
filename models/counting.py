"""Count a forward pass's FLOPs as PyTorch does, and name the work that its counter passes over."""

import inspect
import re
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.flop_counter import FlopCounterMode, flop_registry

FLOPS_TOLERANCE = 0.05
# ATen's operators that do the work of a matrix product, or more, and that have no formula in the counter.
UNCOUNTED = re.compile(
    r"fft|rnn|lstm|gru|linalg|cdist|pdist|euclidean|trilinear|attention|transformer|sparse|conv|mm$"
)
ELEMENT_WISE = re.compile(r"linalg_(vector_norm|cross)|_thnn_fused_")  # though their names match those
# These take one multiply-add for each element of their largest tensor.
VECTOR_PRODUCTS = ("dot", "vdot", "mv", "addmv", "addr")
# These make the tensor into which a kernel writes its result, or take one from NumPy.
ALLOCATIONS = re.compile(r"empty|zeros|lift_fresh")


class Count(NamedTuple):
    flops: int
    unseen: list[str]  # operators whose work is not in it


class Observer(TorchDispatchMode):
    """A dispatch mode that also takes higher-order operators, such as FlexAttention, each as one call."""

    supports_higher_order_operators = True


class HigherOrderWork(Observer):
    """Runs and names the higher-order operators, which PyTorch's counter refuses."""

    def __init__(self) -> None:
        super().__init__()
        self.operators: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not isinstance(func, torch._ops.HigherOrderOperator):
            return func(*args, **(kwargs or {}))
        self.operators.add(func.name())
        with _disable_current_modes():
            return func(*args, **(kwargs or {}))


class UnseenWork(TorchDispatchMode):
    def __init__(self, activation_size: int) -> None:
        super().__init__()
        self.activation_size = activation_size
        self.operators: set[str] = set()
        self.vector_flops = 0
        self.broadcast_flops = 0  # of products that are written as a multiplication and a sum
        self.functions = dict(forward_codes())
        self.in_functions: dict[str, set[Any]] = defaultdict(set)  # each autograd.Function's operators

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, operator = func(*args, **(kwargs or {})), func.overloadpacket
        name = operator.__name__
        for frame, _ in () if torch.is_grad_enabled() else traceback.walk_stack(None):
            if function := self.functions.get(frame.f_code):
                self.in_functions[function].add(operator)
        if operator in flop_registry or ELEMENT_WISE.match(name):
            return result
        if func.namespace not in ("aten", "prim", "profiler") or UNCOUNTED.search(name):
            self.operators.add(str(operator))
        elif name in VECTOR_PRODUCTS:
            self.vector_flops += 2 * max(sizes(result, *args))
        elif name == "mul" and result.numel() > max(2 * sum(sizes(*args)), self.activation_size):
            self.broadcast_flops += 2 * result.numel()
        return result

    def outside_kernels(self) -> Iterator[str]:
        """The autograd.Functions that allocate a result and call no product: a kernel did their work."""
        for function, operators in self.in_functions.items():
            allocates = any(ALLOCATIONS.search(operator.__name__) for operator in operators)
            if allocates and operators.isdisjoint(flop_registry):
                yield function


def forward_codes(base: Any = torch.autograd.Function) -> Iterator[tuple[object, str]]:
    """The code of each autograd.Function's forward, and the name of its class."""
    for function in base.__subclasses__():
        yield getattr(inspect.unwrap(function.forward), "__code__", None), function.__name__
        yield from forward_codes(function)


def sizes(*values: object) -> list[int]:
    return [value.numel() for value in values if isinstance(value, Tensor)]


def count_flops(forward: Callable[[], object], activation_size: int = 0) -> Count:
    """The FLOPs of the matrix products in any function. Norms and other element-wise work count as none.

    A product by broadcasting is element-wise work too, up to `activation_size` elements. Fused attention and
    fused recurrent layers show no products, so they are unfused here. Gradients are on, or
    nn.MultiheadAttention would take a fused path too.
    """
    with (
        torch.enable_grad(),
        torch.compiler.set_stance("force_eager"),
        sdpa_kernel(SDPBackend.MATH),
        ExitStack() as restore,
        UnseenWork(activation_size) as unseen,
        FlopCounterMode(display=False) as counter,
        HigherOrderWork() as higher_order,
    ):
        for backend in (torch.backends.mkldnn, torch.backends.cudnn):  # `flags` would reset all other flags
            restore.callback(setattr, backend, "enabled", backend.enabled)
            backend.enabled = False  # type: ignore[attr-defined]
        forward()
    flops = counter.get_total_flops() + unseen.vector_flops
    if unseen.broadcast_flops > FLOPS_TOLERANCE * flops:
        unseen.operators.add("an outer product by broadcasting")
    return Count(flops, sorted({*unseen.operators, *higher_order.operators, *unseen.outside_kernels()}))
