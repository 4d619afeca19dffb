"""The native loop by which threads share a list of tasks.

Every thread draws tickets from one counter, and each ticket is one chunk of one task. So a helper
that comes late, or never, costs nothing: the caller does the chunks itself. The caller returns
only once no helper is inside, which also holds Ctrl-C back until all writing has stopped.
"""

import sys

from opreg.kernel.llvm.drivers import Word

_YIELD = "SwitchToThread" if sys.platform == "win32" else "sched_yield"

# %counters is two words: the next ticket, and the number of threads inside.
SOURCE = f"""
define void @share(ptr %counters, ptr %tasks, i64 %words, i64 %wait) nounwind {{
entry:
  %inside = getelementptr i64, ptr %counters, i64 1
  %entered = atomicrmw add ptr %inside, i64 1 seq_cst
  br label %draw
draw:
  %drawn.at = phi i64 [0, %entry], [%at, %work]
  %drawn.base = phi i64 [0, %entry], [%base, %work]
  %ticket = atomicrmw add ptr %counters, i64 1 seq_cst
  br label %seek
seek:
  %at = phi i64 [%drawn.at, %draw], [%next.at, %skip]
  %base = phi i64 [%drawn.base, %draw], [%next.base, %skip]
  %more = icmp slt i64 %at, %words
  br i1 %more, label %look, label %leave
look:
  %task = getelementptr i64, ptr %tasks, i64 %at
  %count.at = getelementptr i64, ptr %task, i64 {Word.COUNT.value}
  %count = load i64, ptr %count.at
  %grain.at = getelementptr i64, ptr %task, i64 {Word.GRAIN.value}
  %grain = load i64, ptr %grain.at
  %chunk = sub i64 %ticket, %base
  %start = mul i64 %chunk, %grain
  %here = icmp slt i64 %start, %count
  br i1 %here, label %work, label %skip
skip:
  %length = load i64, ptr %task
  %next.at = add i64 %at, %length
  %spare = sub i64 %grain, 1
  %padded = add i64 %count, %spare
  %chunks = udiv i64 %padded, %grain
  %next.base = add i64 %base, %chunks
  br label %seek
work:
  %end = add i64 %start, %grain
  %short = icmp slt i64 %end, %count
  %stop = select i1 %short, i64 %end, i64 %count
  %function.at = getelementptr i64, ptr %task, i64 {Word.FUNCTION.value}
  %function = load ptr, ptr %function.at
  call void %function(ptr %task, i64 %start, i64 %stop)
  br label %draw
leave:
  %left = atomicrmw sub ptr %inside, i64 1 seq_cst
  %waits = icmp ne i64 %wait, 0
  br i1 %waits, label %poll, label %done
poll:
  %others = load atomic i64, ptr %inside seq_cst, align 8
  %alone = icmp eq i64 %others, 0
  br i1 %alone, label %done, label %pause
pause:
  call void @{_YIELD}()
  br label %poll
done:
  ret void
}}
declare void @{_YIELD}()
"""
