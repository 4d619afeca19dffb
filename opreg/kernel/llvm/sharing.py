"""The native loops by which threads share a list of tasks.

A caller posts its job on a board, and every thread draws tickets, each for one chunk of one task.
So a helper that comes late, or never, costs nothing: the caller does the chunks itself. It returns
only once no helper is inside, which also holds Ctrl-C back until all writing has stopped.

The tickets are dealt into lanes. Each thread empties its own lane before it helps in the others, so
from step to step it works on what its own core has cached. For the same reason, successive jobs
take a task's chunks in opposite orders.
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

LANES = 32  # Further threads share them.

# From the task at %at, whose first ticket is %base, to the next.
_STEP_OVER = f"""
  %task = getelementptr i64, ptr %tasks, i64 %at
  %length = load i64, ptr %task
  %next.at = add i64 %at, %length
  %chunks.at = getelementptr i64, ptr %task, i64 {Word.CHUNKS.value}
  %chunks = load i64, ptr %chunks.at
  %next.base = add i64 %base, %chunks
"""

# Does chunks until the tickets run out, in its home lane first.
_WORK = f"""
; tasks, their chunks, the lanes' counters, free seats, backwards, threads that have done a chunk,
; lanes, and OpenMP's function for a thread's number
%Job = type {{ ptr, i64, ptr, i64, i1, i64, i64, ptr }}
%Counter = type [8 x i64]  ; Each has a cache line to itself.

define internal void @work(ptr %job, i64 %home) nounwind {{
entry:
  %whole = load %Job, ptr %job
  %tasks = extractvalue %Job %whole, 0
  %total = extractvalue %Job %whole, 1
  %counters = extractvalue %Job %whole, 2
  %backwards = extractvalue %Job %whole, 4
  %lanes = extractvalue %Job %whole, 6
  br label %enter
enter:
  %turn = phi i64 [0, %entry], [%next.turn, %leave]
  %had.worked = phi i64 [0, %entry], [%worked, %leave]
  %visited = add i64 %home, %turn
  %lane = urem i64 %visited, %lanes
  %counter = getelementptr %Counter, ptr %counters, i64 %lane
  %first.scaled = mul i64 %lane, %total
  %limit.scaled = add i64 %first.scaled, %total
  %first = udiv i64 %first.scaled, %lanes
  %limit = udiv i64 %limit.scaled, %lanes
  br label %draw
draw:
  %drawn.at = phi i64 [0, %enter], [%at, %run]
  %drawn.base = phi i64 [0, %enter], [%base, %run]
  %worked = phi i64 [%had.worked, %enter], [1, %run]
  %drawn = atomicrmw add ptr %counter, i64 1 seq_cst
  %ticket = add i64 %first, %drawn
  %valid = icmp slt i64 %ticket, %limit
  br i1 %valid, label %seek, label %leave
seek:
  %at = phi i64 [%drawn.at, %draw], [%next.at, %seek]
  %base = phi i64 [%drawn.base, %draw], [%next.base, %seek]
{_STEP_OVER}
  %here = icmp slt i64 %ticket, %next.base
  br i1 %here, label %run, label %seek
run:
  ; The task's tickets in this lane run from low to before high.
  %low = call i64 @llvm.smax.i64(i64 %base, i64 %first)
  %high = call i64 @llvm.smin.i64(i64 %next.base, i64 %limit)
  %from.low = sub i64 %ticket, %low
  %last = sub i64 %high, 1
  %mirrored = sub i64 %last, %from.low
  %taken = select i1 %backwards, i64 %mirrored, i64 %ticket
  %chunk = sub i64 %taken, %base
  %grain.at = getelementptr i64, ptr %task, i64 {Word.GRAIN.value}
  %grain = load i64, ptr %grain.at
  %count.at = getelementptr i64, ptr %task, i64 {Word.COUNT.value}
  %count = load i64, ptr %count.at
  %start = mul i64 %chunk, %grain
  %end = add i64 %start, %grain
  %stop = call i64 @llvm.smin.i64(i64 %end, i64 %count)
  %function.at = getelementptr i64, ptr %task, i64 {Word.FUNCTION.value}
  %function = load ptr, ptr %function.at
  call void %function(ptr %task, i64 %start, i64 %stop)
  br label %draw
leave:
  %next.turn = add i64 %turn, 1
  %more = icmp slt i64 %next.turn, %lanes
  br i1 %more, label %enter, label %done
done:
  %workers = getelementptr %Job, ptr %job, i32 0, i32 5
  %before = atomicrmw add ptr %workers, i64 %worked seq_cst
  ret void
}}

define internal void @work.in.team(ptr %job) nounwind {{
  %numbering.at = getelementptr %Job, ptr %job, i32 0, i32 7
  %numbering = load ptr, ptr %numbering.at
  %number = call i32 %numbering()
  %home = zext i32 %number to i64
  call void @work(ptr %job, i64 %home)
  ret void
}}

declare i64 @llvm.smin.i64(i64, i64)
declare i64 @llvm.smax.i64(i64, i64)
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
define i64 @LEAD(ptr %tasks, i64 %words, i64 %seats, ptr %team, ptr %numbering) nounwind {{
entry:
  %job = alloca %Job, align 64
  %counters = alloca %Counter, i32 {LANES}, align 64
  %threads = add i64 %seats, 1
  %lanes = call i64 @llvm.smin.i64(i64 %threads, i64 {LANES})
  br label %clear
clear:
  %lane = phi i64 [0, %entry], [%next.lane, %clear]
  %counter = getelementptr %Counter, ptr %counters, i64 %lane
  store i64 0, ptr %counter
  %next.lane = add i64 %lane, 1
  %unclear = icmp slt i64 %next.lane, %lanes
  br i1 %unclear, label %clear, label %count
count:
  %at = phi i64 [0, %clear], [%next.at, %count]
  %base = phi i64 [0, %clear], [%next.base, %count]
{_STEP_OVER}
  %more = icmp slt i64 %next.at, %words
  br i1 %more, label %count, label %describe
describe:
  %number = atomicrmw add ptr @jobs, i64 1 monotonic
  %backwards = trunc i64 %number to i1
  %job.0 = insertvalue %Job zeroinitializer, ptr %tasks, 0
  %job.1 = insertvalue %Job %job.0, i64 %next.base, 1
  %job.2 = insertvalue %Job %job.1, ptr %counters, 2
  %job.3 = insertvalue %Job %job.2, i64 %seats, 3
  %job.4 = insertvalue %Job %job.3, i1 %backwards, 4
  %job.6 = insertvalue %Job %job.4, i64 %lanes, 6
  %job.7 = insertvalue %Job %job.6, ptr %numbering, 7
  store %Job %job.7, ptr %job
  %lent = icmp ne ptr %team, null
  br i1 %lent, label %borrow, label %post
borrow:
  call void %team(ptr @work.in.team, ptr %job, i32 0, i32 0)
  br label %done
post:
  %address = ptrtoint ptr %job to i64
  %attempt = cmpxchg ptr @board, i64 0, i64 %address seq_cst seq_cst
  %posted = extractvalue {{ i64, i1 }} %attempt, 1
  call void @work(ptr %job, i64 0)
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
define void @HELP(i64 %home) nounwind {{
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
  call void @work(ptr %job, i64 %home)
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
    """Runs one or more packed tasks that cover so many elements in all, and waits for them."""
    lead, assist = _loops()
    helpers = min(threads.get_num_threads(), elements // PER_THREAD or 1) - 1
    if helpers and (team := threads.openmp_team()):
        start = time.perf_counter()
        if lead(tasks, len(tasks) // 8, helpers, *team) == 1:
            threads.team_was_absent(time.perf_counter() - start)
    else:
        threads.offer(helpers, assist)
        lead(tasks, len(tasks) // 8, helpers, None, None)


@functools.cache
def _loops() -> tuple[Any, Any]:
    names = fresh_symbol("lead"), fresh_symbol("help")
    source = _WORK + _BOARD + _LEAD.replace("LEAD", names[0]) + _HELP.replace("HELP", names[1])
    lead, assist = compile_functions(source, *names)
    word, pointer = ctypes.c_int64, ctypes.c_void_p
    leading = ctypes.CFUNCTYPE(word, ctypes.c_char_p, word, word, pointer, pointer)
    return leading(lead), ctypes.CFUNCTYPE(None, word)(assist)


after_fork(_loops.cache_clear)  # The parent's board may show threads that a child lacks.
