"""Choose between a fused GPU kernel and the plain torch code that defines its result.

We cannot test every GPU, driver and Triton. So when a kernel first meets a device, a dtype or a
width, it runs beside the plain code on a small random sample. If it fails or disagrees, the plain
code runs in its place from then on, and a warning says so.
"""

import functools
import importlib
import logging
import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from nemo_rl_moe.config import kernel_switches
from nemo_rl_moe.errors import first_line

logger = logging.getLogger(__name__)

KERNELS = "nemo_rl_moe.gpu.kernels"  # imported late, as only CUDA builds of torch bring Triton
OPERATIONS: dict[str, "Fused"] = {}
verdicts: dict[tuple[str, Hashable], bool] = {}  # by an operation's name and kind of arguments


def is_on() -> bool:
    return os.environ.get(kernel_switches.FUSED) != "0"


def describe() -> str:
    """Name the kernels that this process uses on its GPU, for messages."""
    failed = sorted({name for (name, _), passed in verdicts.items() if not passed})
    return "our fused GPU kernels" + (f", except for {', '.join(failed)}" if failed else "")


class Draw:
    """Draws a sample's tensors. It has its own seed, so a check changes no other random number."""

    ROWS = 37  # a prime, so that the last tile of any kernel is partly filled

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.generator = torch.Generator().manual_seed(0)

    def normal(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        values = torch.randn(tuple(shape), generator=self.generator, device="cpu")
        return values.to(self.device, dtype)

    def integers(self, below: int, *shape: int) -> Tensor:
        return torch.randint(below, shape, generator=self.generator, device="cpu").to(self.device)

    def like(self, tensor: Any) -> Any:
        """Random values in the shape of `tensor`, which may be None."""
        return None if tensor is None else self.normal(tensor.shape, tensor.dtype)

    def rows(self, tensor: Any) -> Any:
        """A few random rows in the shape of those of `tensor`, which may be None."""
        return None if tensor is None else self.normal((self.ROWS, *tensor.shape[1:]), tensor.dtype)


def largest_error(found: Any, expected: Any, limit: float | None = None) -> float:
    """The largest difference of two trees of tensors, as a multiple of what rounding explains.

    That relative `limit` follows the narrowest type in the trees, unless it is given.
    """
    ours, theirs = (
        [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
        for tree in (found, expected)
    )
    is_narrow = any(each.dtype in (torch.bfloat16, torch.float16) for each in theirs)
    errors = [0.0]
    for own, other in zip(ours, theirs, strict=True):
        if own.shape != other.shape or not other.is_floating_point():
            errors.append(0.0 if torch.equal(own, other) else torch.inf)
        elif other.numel():
            squares = other.float().square()
            # A sum that cancels keeps the rounding of its terms, for which its neighbours stand.
            sizes = squares.sqrt() + squares.mean(-1, keepdim=True).sqrt() + squares.mean().sqrt()
            relative = (own.float() - other.float()).abs() / (sizes + 1e-30)
            errors.append(float(relative.nan_to_num(torch.inf).max()))
    return max(errors) / (limit or (2**-5 if is_narrow else 1e-4))


def passes(name: str, kind: Hashable, measure: Callable[[], float]) -> bool:
    """Whether to use a fused operation. `measure` gives its `largest_error` on a sample."""
    if not is_on():
        return False
    if (name, kind) not in verdicts:
        fault = _fault_of(measure)
        verdicts[name, kind] = fault is None
        if fault:
            logger.warning(
                f"The fused GPU kernel {name} {fault}. Plain torch operations run in its place, "
                "so the results are right, and the run is slower. "
                "`make gpu-report` writes a report that helps us to fix it."
            )
    return verdicts[name, kind]


def _fault_of(measure: Callable[[], float]) -> str | None:
    try:
        # The hooks hide the sample from any activation checkpoint around the caller.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
            error = measure()
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:
        return f"could not run ({type(failure).__name__}: {first_line(failure)})"
    return None if error <= 1 else f"differs from the plain result by {error:.3g} times its limit"


class Fused:
    """An operation that runs as one fused kernel on a GPU, and as `plain` anywhere else.

    The kernel is the function of the same name in `kernels.py`, unless `kernel` is given. Neither
    is differentiable. `sample(draw, *arguments)` returns small arguments of the same kind.
    """

    def __init__(
        self,
        plain: Callable[..., Any],
        sample: Callable[..., Sequence[Any]],
        kernel: Callable[..., Any] | None,
        limit: float | None,
    ) -> None:
        self.name, self.plain, self.sample, self.limit = plain.__name__, plain, sample, limit
        if kernel:
            self.kernel = kernel
        OPERATIONS[self.name] = self

    @functools.cached_property
    def kernel(self) -> Callable[..., Any]:
        return getattr(importlib.import_module(KERNELS), self.name)

    def __call__(self, *arguments: Any) -> Any:
        if arguments[0].is_cuda:
            kind = arguments[0].device, *map(_kind_of, arguments)
            if passes(self.name, kind, lambda: self.error_on_a_sample(*arguments)):
                return self.kernel(*arguments)
        return self.plain(*arguments)

    @torch.no_grad()
    def error_on_a_sample(self, *arguments: Any) -> float:
        """Compare the kernel with the plain code: the results, and what each changed in place."""
        sample = self.sample(Draw(arguments[0].device), *arguments)
        copy = tree_map_only(Tensor, Tensor.clone, sample)
        return largest_error((self.kernel(*copy), copy), (self.plain(*sample), sample), self.limit)


def _kind_of(argument: Any) -> object:
    """What decides which binary of a kernel runs. Numbers and row counts do not."""
    if isinstance(argument, Tensor):
        return argument.dtype, argument.shape[1:]
    return type(argument)


def fused(
    sample: Callable[..., Sequence[Any]],
    kernel: Callable[..., Any] | None = None,
    limit: float | None = None,
) -> Callable[[Callable[..., Any]], Fused]:
    """Decorate the plain code of a `Fused` operation."""
    return lambda plain: Fused(plain, sample, kernel, limit)
