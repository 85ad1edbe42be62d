"""The `%%tile` magic, and what loading it sets up."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

from IPython.core.error import UsageError as MagicUsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, cell_magic, magics_class, no_var_expand

import tilelang_core as tilelang
from tilelang_core import worker
from tilelang_core.errors import TileError

from ..errors import UsageError, presented
from ..inspection.function import of_kernel
from ..options.parsing import FLAGS
from . import body, garbage
from .execution import Cell
from .history import CellHistory
from .output import Editor

#: Controls stay alive for this many cells. An older cell's report stays, and running it again brings them back.
_LIVE_CELLS = 64


@magics_class
class TileMagics(Magics):
    def __init__(self, shell: InteractiveShell) -> None:
        super().__init__(shell)
        self._history = CellHistory()
        self._live: OrderedDict[Hashable, Cell] = OrderedDict()
        self._editor = Editor()
        shell.events.register("pre_run_cell", self._note_cell)

    def _note_cell(self, info: Any) -> None:
        self._editor = Editor(getattr(info, "cell_id", None), info.raw_cell)

    @no_var_expand
    @cell_magic
    def tile(self, line: str, text: str) -> Any:
        """Compile a TileLang kernel, run it, check it and time it, and show how it was compiled.

            %%tile --ref torch.matmul M=1024 N=1024 K=1024 block_N=128,256
            @tilelang.jit
            def matmul(A, B, block_M=128, block_N=128): ...

        The body is ordinary Python in the notebook's namespace, with `T`, `tilelang` and `torch` ready. Kernels that
        it compiles or calls are reported, with its own tensors. If it calls none, its last kernel is compiled with
        the pairs and run on generated inputs. A wrong result or an error fails the cell.

        Pairs. A value is any Python expression, and runs until the next pair or flag. A backslash continues the line.

            M=4096            A parameter, a T.const or T.dynamic size, or a scalar argument.
            stages=2,3,4      Several values make a control, and a chart of those that you try.
            M=N=K=512,1024    Names that move together.
            block=*sizes      The members of a list or a range, as several values.
            offsets=my_tensor A tensor, in place of the random one. Use it for indices and masks.
            mean=X.mean()     A value can use the pairs before it.
            M,N=*shapes       Takes each value apart. The shapes may be in a dictionary, by name.
            N=16_384          Or 2**14. Since 16,384 and 2^14 can be read in two ways, they are refused.

        Whole operators. The body can use the pairs too, and then runs again for each control.

            --call FUNCTION   Check and time this function, such as a wrapper of several kernels. It takes the pairs.
            --inputs FUNCTION Makes the arguments, from the pairs that it names: a tuple, or a dictionary by name.
            --grad            With --call, also check and time the gradients.

        Checking.

            --ref FUNCTION    Takes the inputs in order and returns the outputs in order, those written in place
                              included. Outputs start as NaN, and every element is compared. A lambda here can use the
                              pairs: lambda x: x * scale.
            --rtol X          The relative tolerance. By default both follow from the dtypes, and are shown.
            --atol X          The absolute tolerance. By default, a share of the median magnitude of each row.
            --seed N          For the generated inputs. The default is 0.
            --simulate        First look for races, hangs, bad accesses and bank conflicts in the simulator. With no
                              GPU it looks at a few blocks by default.

        Looking inside.

            --watch NAMES     Show these tiles at every write: scores,acc. With no names, all of them.
            --expect VALUES   What tiles should hold, as {"scores": function}, or an earlier kernel.
            --block INDEX     The block to look into: 3, or 1,0,2, or bx=1, by=0.

        Timing. It repeats the kernel on copies of whatever it writes, so your tensors see one run.

            --vs FUNCTION     A baseline for speed, in place of the reference. Repeat it for several.
            --flops X         The work of one call, in place of the counted work. It can use the pairs: 2*M*N*K.
            --profile         Show where the time goes, line by line, and why. With no GPU it shows an estimate.
            --no-ncu          Leave Nsight Compute's stall reasons out of the profile, which saves some seconds.
            --tune            Try every combination of the pairs, and give the fastest as a line to paste. Values that
                              change the tensors' shapes make a sweep. An interrupt keeps what was measured.
                              With block_M=auto it finds the values itself, and times the most promising dozen. For a
                              GPU that is absent, it ranks them by their estimates.
            --yes             Go ahead with a search of over 1,000 combinations.
            --sweep           Check and time every combination of the pairs, for a chart and a table.

        Targets.

            --target NAME     auto (the GPU, else cpu), cpu, cuda, hip, cutedsl, or an architecture such as sm_80,
                              sm_90a or gfx942. One whose device is absent is simulated. A problem too large for
                              the CPU is then only "Partly checked"; --target cpu compares all of it.
            --on EXECUTOR     Compile here, but run, check and time where this concurrent.futures.Executor or Dask
                              client has its GPU. workbench.run_on(executor) makes it the default, and None undoes it.
            --code NAMES      More code for the report: ptx, sass, or other targets, with commas between them.

        Safety. A new kernel first runs in a worker process, so a fault or a hang does not cost the notebook.

            --timeout SECONDS The time limit of that trial run. The default is 10.
            --no-trial        Skip it.

        Keeping the result.

            -o NAME           A variable with .kernel, .inputs, .outputs, .passed, .seconds, .baseline_seconds,
                              .bank_conflicts, .table, .report, .detail, .figure(title) and .to_html(path).
        """
        assert self.shell is not None
        try:
            return self._execute(Cell(self.shell, line, text, self._history, self._editor))
        except UsageError as mistake:
            raise MagicUsageError(*mistake.args) from None

    def _execute(self, cell: Cell) -> Any:
        try:
            return cell.execute()
        except (UsageError, MagicUsageError):
            raise
        except (Exception, KeyboardInterrupt) as error:
            presented(error)
            raise
        finally:
            cell.release()
            self._keep_alive(cell)

    def _keep_alive(self, cell: Cell) -> None:
        """Without ids, two cells with kernels of one name cannot be told from two runs of one cell, so both live on."""
        key = self._editor.cell_id or id(cell)
        if earlier := self._live.pop(key, None):
            earlier.controls.close()
        self._live[key] = cell
        while len(self._live) > _LIVE_CELLS:
            self._live.popitem(last=False)[1].controls.close()


def install(shell: InteractiveShell) -> None:
    shell.register_magics(TileMagics(shell))
    shell.set_hook("complete_command", lambda *_: list(FLAGS), re_key=r"%%tile\b.*\s-\S*$")
    body.prepare(shell.user_ns)
    assert shell.display_formatter is not None
    shell.display_formatter.mimebundle_formatter.for_type(tilelang.JITKernel, _displayed)
    try:
        tilelang.alias()
    except TileError as error:
        warnings.warn(f"`import tilelang` will not give this compiler: {error.message}", stacklevel=1)
    garbage.freeze_libraries()
    worker.warm(simulates=bool(tilelang.gpu_kind()))
    threading.Thread(target=_warm_up, name="tile-warm-up", daemon=True).start()


def _displayed(kernel: tilelang.JITKernel) -> dict[str, Any]:
    return {**of_kernel(kernel)._repr_mimebundle_(), "text/plain": repr(kernel)}


def _warm_up() -> None:
    """Pay the start-up costs while the user is still reading, so that the first cell answers as soon as later ones."""
    with contextlib.suppress(Exception):  # Whatever fails here fails again in the cell, where it can be reported.
        tilelang.warm_up()
        if not tilelang.gpu_kind():
            tilelang.warm_up("cuda")
