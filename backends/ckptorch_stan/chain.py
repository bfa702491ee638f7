"""A chain's state, and the CmdStan arguments for its next segment. It does no I/O."""

from collections.abc import Sequence
from copy import deepcopy

from msgspec import Struct
from msgspec.structs import replace

from ckptorch_stan.adaptation import DualAveraging, Metric, Moments, windows
from ckptorch_stan.arguments import Command, Settings

# The seed must stay, because `transformed data` may draw from it. Stan derives an independent
# stream from each `id`, so segments differ in that, by enough to stay clear of other chains.
STREAM_STRIDE = 1_000_003

# A search for a step size that starts afresh needs as long as Stan gives it by default.
_SHORTEST_SEARCH = 50

# A window of no iterations never ends, so only the step size adapts.
_KEEP_METRIC = {"init_buffer": "0", "window": "0", "term_buffer": "0"}


class Chain(Struct):
    """All that is needed to continue a chain. Checkpoints store it under these field names."""

    id: int
    segments: int = 0
    warmed: int = 0
    """Iterations of warm-up."""
    draws: int = 0
    """Rows after warm-up."""
    finished: bool = False
    columns: list[str] = []
    position: list[float] = []
    dimension: int = 0
    stepsize: float | None = None
    """None while the command's own value applies. The same holds for the metrics."""
    diagonal_metric: list[float] | None = None
    dense_metric: list[list[float]] | None = None
    moments: Moments | None = None
    """The running variance of the current warm-up window."""
    search: DualAveraging | None = None
    """The search for the final step size, if a segment began after the last window."""
    written: dict[str, int] = {}
    """The length of each output file, by the argument that names it."""
    warmup_s: float = 0.0
    sampling_s: float = 0.0

    @property
    def inverse_metric(self) -> Metric | None:
        return self.diagonal_metric or self.dense_metric


class Progress:
    """Advances a chain. Each segment is one CmdStan process, for either warm-up or sampling."""

    def __init__(self, command: Command, chain: Chain) -> None:
        self.chain = chain
        self._command = command
        self._adapts = command.flag("engaged")
        self._term_buffer = command.integer("term_buffer")
        self._windows: list[range] = []
        if self._adapts and command["metric"] != "unit_e":
            first = command.integer("init_buffer"), command.integer("window")
            planned = windows(command.num_warmup, *first, self._term_buffer)
            self._windows = [each for each in planned if len(each) > 1]  # One draw has no variance.
        self._window_end: Chain | None = None

    @property
    def in_warmup(self) -> bool:
        return self.chain.warmed < self._command.num_warmup

    def resume_point(self) -> Chain:
        """The end of the last window, if one was finished since the restore; else the last row.

        So a window is run again from its start at most once, even if it outlasts an allocation.
        """
        now = self.chain
        if not self._window_end:
            return now
        return replace(self._window_end, segments=now.segments, warmup_s=now.warmup_s)

    def begin_segment(self) -> Settings:
        chain = self.chain
        settings = self._warmup_settings() if self.in_warmup else self._sampling_settings()
        settings["id"] = str((chain.id + chain.segments * STREAM_STRIDE) % 2**31)
        if chain.stepsize:
            settings["stepsize"] = repr(chain.stepsize)
        chain.segments += 1
        return settings

    def add_warmup(self, row: list[float], unconstrained: Sequence[float]) -> None:
        """Call it after the row is written."""
        chain, iteration = self.chain, self.chain.warmed
        chain.warmed, chain.position, chain.dimension = iteration + 1, row, len(unconstrained)
        if not self._adapts or not unconstrained:
            return
        if chain.search:
            next_try = chain.search.learn(row[chain.columns.index("accept_stat__")])
            chain.stepsize = next_try if self.in_warmup else chain.search.result
            return
        chain.stepsize = row[chain.columns.index("stepsize__")]
        for window in self._windows:
            if iteration in window:
                self._add_to_window(unconstrained, is_last=iteration == window[-1])

    def add_draw(self, row: list[float]) -> None:
        self.chain.draws += 1
        self.chain.position = row

    def end_warmup(self, printed_stepsize: float) -> None:
        self._window_end = None
        if self._adapts and self.chain.dimension and not self.chain.search:
            self.chain.stepsize = printed_stepsize

    def _add_to_window(self, unconstrained: Sequence[float], *, is_last: bool) -> None:
        chain, dense = self.chain, self._command["metric"] == "dense_e"
        chain.moments = chain.moments or Moments.empty(len(unconstrained), dense=dense)
        chain.moments.add(unconstrained)
        if is_last:
            if dense:
                chain.dense_metric = chain.moments.covariance()
            else:
                chain.diagonal_metric = chain.moments.variance()
            chain.moments = None
            self._window_end = deepcopy(chain)

    def _warmup_settings(self) -> Settings:
        done = self.chain.warmed
        left = self._command.num_warmup - done
        settings = {"num_warmup": str(left), "num_samples": "0", "save_warmup": "1", "thin": "1"}
        if not self._adapts:
            return settings
        ahead = [range(w.start - done, w.stop - done) for w in self._windows if w.stop > done]
        if not ahead:
            return settings | self._search_settings(left)
        first = ahead[0]
        if first.start >= 0 and windows(left, first.start, len(first), self._term_buffer) == ahead:
            return settings | {"init_buffer": str(first.start), "window": str(len(first))}
        # CmdStan cannot be given half a window. It runs to the end of this one, and the metric
        # is then estimated here, from all its parts.
        return settings | _KEEP_METRIC | {"num_warmup": str(first.stop)}

    def _search_settings(self, left: int) -> Settings:
        if self.chain.search and left < _SHORTEST_SEARCH:
            # CmdStan cannot be given half a search either, so it goes on here, step by step.
            return {"num_warmup": "1", "engaged": "0"}
        command = self._command
        delta, gamma, kappa, t0 = (float(command[n]) for n in ("delta", "gamma", "kappa", "t0"))
        first = self.chain.stepsize or float(command["stepsize"])
        self.chain.search = DualAveraging(first, delta, gamma, kappa, t0)
        return _KEEP_METRIC

    def _sampling_settings(self) -> Settings:
        thin, draws = self._command.integer("thin"), self.chain.draws
        left = max(self._command.integer("num_samples") - draws * thin, 0)
        # CmdStan keeps its first iteration, so those that thinning drops are run as warm-up.
        dropped = thin - 1 if draws and left else 0
        return {
            "num_warmup": str(dropped),
            "num_samples": str(left),
            "save_warmup": "0",
            "engaged": "0",
        }
