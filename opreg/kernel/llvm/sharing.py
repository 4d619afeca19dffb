"""The native loops by which threads share a list of tasks.

A caller posts its job on a board, and every thread draws tickets from the job's counter. Each
ticket is one chunk of one task. So a helper that comes late, or never, costs nothing: the caller
does the chunks itself. It returns only once no helper is inside, which also holds Ctrl-C back until
all writing has stopped.

Successive jobs take their chunks in opposite orders, so that each starts on what the last one left
in the cache.
"""

import ctypes
import functools
import sys
import time
from typing import Any

from opreg.core.forking import after_fork
from opreg.device import threads
from opreg.kernel.llvm.drivers import Word
from opreg.kernel.llvm.machine import compile_functions, fresh_symbol

PER_THREAD = 1 << 15  # With fewer elements than this each, a helper costs more than it saves.
PATIENCE = 2500
"""How often an idle helper yields before it sleeps: about a millisecond, which spans the Python
between a step's kernels. Both falling asleep and waking take the GIL from the caller."""

_YIELD = "SwitchToThread" if sys.platform == "win32" else "sched_yield"

# Does chunks until the tickets run out.
_WORK = f"""
; tasks, their words, next ticket, free seats, backwards, threads that have done a chunk
%Job = type {{ ptr, i64, i64, i64, i1, i64 }}

define internal void @work(ptr %job) nounwind {{
entry:
  %whole = load %Job, ptr %job
  %tasks = extractvalue %Job %whole, 0
  %words = extractvalue %Job %whole, 1
  %backwards = extractvalue %Job %whole, 4
  %tickets = getelementptr %Job, ptr %job, i32 0, i32 2
  br label %draw
draw:
  %drawn.at = phi i64 [0, %entry], [%at, %run]
  %drawn.base = phi i64 [0, %entry], [%base, %run]
  %worked = phi i64 [0, %entry], [1, %run]
  %ticket = atomicrmw add ptr %tickets, i64 1 seq_cst
  br label %seek
seek:
  %at = phi i64 [%drawn.at, %draw], [%next.at, %look]
  %base = phi i64 [%drawn.base, %draw], [%next.base, %look]
  %more = icmp slt i64 %at, %words
  br i1 %more, label %look, label %done
look:
  %task = getelementptr i64, ptr %tasks, i64 %at
  %length = load i64, ptr %task
  %next.at = add i64 %at, %length
  %chunks.at = getelementptr i64, ptr %task, i64 {Word.CHUNKS.value}
  %chunks = load i64, ptr %chunks.at
  %next.base = add i64 %base, %chunks
  %here = icmp slt i64 %ticket, %next.base
  br i1 %here, label %run, label %seek
run:
  %from.first = sub i64 %ticket, %base
  %left = sub i64 %next.base, %ticket
  %from.last = sub i64 %left, 1
  %chunk = select i1 %backwards, i64 %from.last, i64 %from.first
  %grain.at = getelementptr i64, ptr %task, i64 {Word.GRAIN.value}
  %grain = load i64, ptr %grain.at
  %count.at = getelementptr i64, ptr %task, i64 {Word.COUNT.value}
  %count = load i64, ptr %count.at
  %start = mul i64 %chunk, %grain
  %end = add i64 %start, %grain
  %short = icmp slt i64 %end, %count
  %stop = select i1 %short, i64 %end, i64 %count
  %function.at = getelementptr i64, ptr %task, i64 {Word.FUNCTION.value}
  %function = load ptr, ptr %function.at
  call void %function(ptr %task, i64 %start, i64 %stop)
  br label %draw
done:
  %workers = getelementptr %Job, ptr %job, i32 0, i32 5
  %before = atomicrmw add ptr %workers, i64 %worked seq_cst
  ret void
}}
"""

# The board holds 0 when free, 1 while its job is being closed, and otherwise the job's address.
# It lives with the code, so it outlasts the interpreter, as a helper may.
_BOARD = f"""
@board = internal global i64 0, align 64
@inside = internal global i64 0, align 64
@jobs = internal global i64 0, align 64
declare void @{_YIELD}()
"""

# Posts a job with so many seats, and works on it. If the board is taken, works alone. Given
# OpenMP's way to start a team, it has that team work instead. Gives how many threads worked.
_LEAD = f"""
define i64 @LEAD(ptr %tasks, i64 %words, i64 %seats, ptr %team) nounwind {{
entry:
  %job = alloca %Job, align 64
  %number = atomicrmw add ptr @jobs, i64 1 monotonic
  %backwards = trunc i64 %number to i1
  %job.0 = insertvalue %Job zeroinitializer, ptr %tasks, 0
  %job.1 = insertvalue %Job %job.0, i64 %words, 1
  %job.3 = insertvalue %Job %job.1, i64 %seats, 3
  %job.4 = insertvalue %Job %job.3, i1 %backwards, 4
  store %Job %job.4, ptr %job
  %lent = icmp ne ptr %team, null
  br i1 %lent, label %borrow, label %post
borrow:
  call void %team(ptr @work, ptr %job, i32 0, i32 0)
  br label %done
post:
  %address = ptrtoint ptr %job to i64
  %attempt = cmpxchg ptr @board, i64 0, i64 %address seq_cst seq_cst
  %posted = extractvalue {{ i64, i1 }} %attempt, 1
  call void @work(ptr %job)
  br i1 %posted, label %close, label %done
close:
  store atomic i64 1, ptr @board seq_cst, align 8
  br label %poll
poll:
  %others = load atomic i64, ptr @inside seq_cst, align 8
  %alone = icmp eq i64 %others, 0
  br i1 %alone, label %free, label %pause
pause:
  call void @{_YIELD}()
  br label %poll
free:
  store atomic i64 0, ptr @board seq_cst, align 8
  br label %done
done:
  %workers.at = getelementptr %Job, ptr %job, i32 0, i32 5
  %workers = load i64, ptr %workers.at
  ret i64 %workers
}}
"""

# Works on whatever is posted, until it has found no seat for a while.
_HELP = f"""
define void @HELP() nounwind {{
entry:
  br label %watch
watch:
  %idle = phi i64 [0, %entry], [%longer, %pause]
  %seen = load atomic i64, ptr @board seq_cst, align 8
  %open = icmp ugt i64 %seen, 1
  br i1 %open, label %enter, label %pause
enter:
  ; Only a job that is still posted after we are counted in is sure to wait for us.
  %entered = atomicrmw add ptr @inside, i64 1 seq_cst
  %address = load atomic i64, ptr @board seq_cst, align 8
  %still = icmp ugt i64 %address, 1
  br i1 %still, label %sit, label %leave
sit:
  %job = inttoptr i64 %address to ptr
  %seats.at = getelementptr %Job, ptr %job, i32 0, i32 3
  %seats = atomicrmw sub ptr %seats.at, i64 1 seq_cst
  %seated = icmp sgt i64 %seats, 0
  br i1 %seated, label %help, label %leave
help:
  call void @work(ptr %job)
  br label %leave
leave:
  %since = phi i64 [%idle, %enter], [%idle, %sit], [0, %help]
  %left = atomicrmw sub ptr @inside, i64 1 seq_cst
  br label %pause
pause:
  %waited = phi i64 [%idle, %watch], [%since, %leave]
  %longer = add i64 %waited, 1
  call void @{_YIELD}()
  %patient = icmp slt i64 %longer, {PATIENCE}
  br i1 %patient, label %watch, label %done
done:
  ret void
}}
"""


def run_tasks(tasks: bytes | ctypes.Array[ctypes.c_char], elements: int) -> None:
    """Runs packed tasks that cover so many elements in all, and returns once all are done."""
    lead, assist = _loops()
    helpers = min(threads.get_num_threads(), elements // PER_THREAD) - 1
    team, start = threads.openmp_team() if helpers > 0 else 0, time.perf_counter()
    if not team:
        threads.offer(helpers, assist)
    if lead(tasks, len(tasks) // 8, helpers, team) == 1 and team:
        threads.team_was_absent(time.perf_counter() - start)


@functools.cache
def _loops() -> tuple[Any, Any]:
    names = fresh_symbol("lead"), fresh_symbol("help")
    source = _WORK + _BOARD + _LEAD.replace("LEAD", names[0]) + _HELP.replace("HELP", names[1])
    lead, assist = compile_functions(source, *names)
    arguments = ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p
    return ctypes.CFUNCTYPE(ctypes.c_int64, *arguments)(lead), ctypes.CFUNCTYPE(None)(assist)


after_fork(_loops.cache_clear)  # The parent's board may show threads that a child lacks.
