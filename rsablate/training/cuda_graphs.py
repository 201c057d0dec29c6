"""Replay the training step as CUDA graphs, after checking a replay against two eager steps."""

import logging
import math
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from rsablate.training.step import Step

log = logging.getLogger(__name__)

# A replay may differ from an eager step by NOISE_FACTOR times the difference of two eager steps in the same
# tensor. That is a poor estimate for a tensor of few elements, so a floor comes from the noisiest tensor.
NOISE_FACTOR, FLOOR_FACTOR, MIN_TOLERANCE = 4.0, 0.25, 1e-3

type State = Sequence[Tensor]

# torch before 2.13 leaves pointers to a graph whose capture failed in its allocators.
_failed_graphs: list[torch.cuda.CUDAGraph] = []


class Recorder(Protocol):
    def record(self, work: Callable[[], object], warm_up: bool) -> Callable[[], None]:
        """Return a function that replays the tensor operations of `work`. It may call `work` meanwhile."""


class CudaGraphs:
    """Records CUDA graphs on the current device. A failed capture raises RuntimeError and is cleaned up."""

    def __init__(self) -> None:
        # Nothing that a graph allocates outlives its replay, so all of them can share one pool.
        self.pool = torch.cuda.graph_pool_handle()
        self.stream = torch.cuda.Stream()

    def record(self, work: Callable[[], object], warm_up: bool) -> Callable[[], None]:
        if warm_up:  # allocates the stream's library workspaces
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
            try:
                with torch.cuda.stream(self.stream):
                    _call_without_host_sync(work)
            finally:
                torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        with torch.cuda.stream(self.stream):
            # Only this thread is restricted, so that another can continue to pin batches.
            graph.capture_begin(self.pool, capture_error_mode="thread_local")
            try:
                _call_without_host_sync(work)
            finally:
                self._end_capture(graph)
        return graph.replay

    def _end_capture(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            if TorchVersion(torch.__version__) < "2.13":
                _failed_graphs.append(graph)
                torch._C._cuda_endAllocateToPool(self.stream.device.index, self.pool)
                torch._C._cuda_releasePool(self.stream.device.index, self.pool)
            # The random generator stays in capture mode until a capture ends normally.
            scratch, reset_graph = torch.empty(1, device=self.stream.device), torch.cuda.CUDAGraph()
            reset_graph.capture_begin(capture_error_mode="thread_local")
            scratch.zero_()
            reset_graph.capture_end()
            raise


def _call_without_host_sync(work: Callable[[], object]) -> None:
    """Call `work`, raising before a host sync is issued, since the sync would invalidate a capture."""
    with warnings.catch_warnings(action="ignore"):  # torch calls the mode a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        work()
    finally:
        torch.cuda.set_sync_debug_mode("default")


class ReplayCheck(NamedTuple):
    """The largest differences from an eager step over the state tensors, relative to the step's change."""

    replay_error: float
    eager_error: float  # of a second eager step
    is_match: bool


class CapturedStep:
    """Calls the methods of a `Step` through one recording for each method and input shape.

    If recording fails or a replay is wrong, `recorder` becomes None and all calls are eager from then on.
    """

    def __init__(self, step: Step, recorder: Recorder | None) -> None:
        self.step, self.recorder = step, recorder
        self.recordings: dict[tuple[object, ...], tuple[list[Tensor], Callable[[], None]]] = {}
        self.static_inputs: dict[tuple[object, ...], Tensor] = {}
        self.checks: dict[Callable[..., None], ReplayCheck] = {}
        self.failure: str | None = None

    def run(self, method: Callable[..., None], *inputs: Tensor) -> None:
        """Have the effect of `method(*inputs)`."""
        key = (method, *(tensor.shape for tensor in inputs))
        if key not in self.recordings and self.recorder is not None:
            initial_state = self.step.copy_state_to_host()
            try:
                self._record(self.recorder, key, method, inputs, initial_state)
            except RuntimeError as error:
                self.failure = str(error).partition("\n")[0]
            if self.failure is not None:
                log.warning(
                    "The step cannot be captured as a CUDA graph (%s). Training continues eagerly.",
                    self.failure,
                )
                self.recorder = None
                self.release_recordings()
            self.step.load_state(initial_state)
        if key not in self.recordings:
            method(*inputs)
            return
        static_inputs, replay = self.recordings[key]
        for static_input, tensor in zip(static_inputs, inputs, strict=True):
            static_input.copy_(tensor)
        replay()

    def release_recordings(self) -> None:
        """Free the graphs and their memory pool."""
        self.recordings.clear()
        self.static_inputs.clear()
        torch.cuda.empty_cache()

    def _record(
        self,
        recorder: Recorder,
        key: tuple[object, ...],
        method: Callable[..., None],
        inputs: tuple[Tensor, ...],
        initial_state: list[Tensor],
    ) -> None:
        """Add a recording under `key`. A method's first recording is compared with two eager calls."""
        gpus = [inputs[0].device] if inputs[0].is_cuda else []

        def compute_state_after(work: Callable[[], None]) -> list[Tensor]:
            self.step.load_state(initial_state)
            with torch.random.fork_rng(gpus):
                work()
            return self.step.copy_state_to_host()

        needs_check = method not in self.checks
        eager_states = [compute_state_after(lambda: method(*inputs)) for _ in range(2 * needs_check)]
        states = (initial_state, *eager_states)
        if needs_check and not all(tensor.isfinite().all() for state in states for tensor in state):
            return  # an overflowed step cannot be compared, so a later one is recorded
        static_inputs = [self._copy_to_static_input(method, *item) for item in enumerate(inputs)]
        with torch.random.fork_rng(gpus):
            replay = recorder.record(lambda: method(*static_inputs), warm_up=needs_check)
        if needs_check:
            replayed_states = [compute_state_after(replay) for _ in range(2)]
            check = self.checks[method] = check_replay(initial_state, eager_states, replayed_states)
            if not check.is_match:
                raise RuntimeError(
                    f"its replay differs from the eager step by {check.replay_error:.2%}, "
                    f"and two eager steps by {check.eager_error:.2%}"
                )
        self.recordings[key] = static_inputs, replay

    def _copy_to_static_input(self, method: Callable[..., None], position: int, tensor: Tensor) -> Tensor:
        """Copy `tensor` into the static buffer for argument `position` of `method`, shared by shape."""
        key = (method, position, tensor.shape)
        return self.static_inputs.setdefault(key, torch.empty_like(tensor)).copy_(tensor)


def check_replay(
    initial_state: State, eager_states: Sequence[State], replayed_states: Sequence[State]
) -> ReplayCheck:
    """Compare a replay with an eager step, within the noise between two `eager_states`.

    Noise from kernels shows between the two `replayed_states` too. Eager steps that differ far more depend
    on Python state, which a replay would freeze, and that difference earns no tolerance.
    """

    def compute_errors(reference_state: State, actual_state: State) -> list[float]:
        return list(map(_compute_relative_error, initial_state, reference_state, actual_state))

    eager_errors = compute_errors(*eager_states)
    replay_errors = compute_errors(eager_states[0], replayed_states[0])
    max_noise = NOISE_FACTOR * max(compute_errors(*replayed_states))
    noises = [min(error, max_noise) for error in eager_errors]
    floor = max(MIN_TOLERANCE, FLOOR_FACTOR * max(noises))
    is_match = all(
        error <= NOISE_FACTOR * noise + floor for error, noise in zip(replay_errors, noises, strict=True)
    )
    return ReplayCheck(max(replay_errors), max(eager_errors), is_match)


def _compute_relative_error(initial: Tensor, reference: Tensor, actual: Tensor) -> float:
    initial, reference, actual = initial.float(), reference.float(), actual.float()
    difference = float((actual - reference).norm())
    if not math.isfinite(difference):
        return math.inf
    return difference and difference / max(float((end - initial).norm()) for end in (reference, actual))
