/* Walks the table that program.py makes of a plan. An address is a slot and a byte offset.
   Each row is an opcode, which program.py defines, and then:

   LAUNCH   kernel, tasks, operand count, argument count, addresses, arguments
   HOST     nothing: Python runs this step
   SET      slot, address
   JUMP     target
   JUMP_IF  slot, target: taken unless the slot is 0
   SWITCH   address of an int32, target count, targets
   POLL     nothing: now and then, lets Python see to its signals
   END      nothing */
#include "threads.h"

#define POLL_NANOSECONDS 50000000
enum { FINISHED = -1 };
const i64 scratch_bytes = SCRATCH_BYTES;

INLINE char *address(const i64 *slots, const i64 *entry) {
    return (char *)(slots[entry[0]] + entry[1]);
}

/* `clock`, if there is one, collects a launch's nanoseconds and runs at its position and the next. */
static i64 walk(const Caller *caller, const i64 *table, i64 *slots, i64 position, i64 *clock) {
    for (i64 deadline = 0;;) {
        const i64 *row = table + position;
        switch (row[0]) {
        case LAUNCH: {
            char *operands[row[3]];
            for (i64 i = 0; i < row[3]; i++) operands[i] = address(slots, row + 5 + 2 * i);
            const i64 start = clock ? nanoseconds() : 0;
            const Job job = {(Kernel *)row[1], operands, row + 5 + 2 * row[3], row[2]};
            if (launch(caller, &job)) return position;
            if (clock) clock[position] += nanoseconds() - start, clock[position + 1]++;
            position += 5 + 2 * row[3] + row[4];
            break;
        }
        case HOST: return position;
        case POLL:
            if (!deadline) deadline = nanoseconds() + POLL_NANOSECONDS;
            else if (nanoseconds() > deadline) return position;
            position++;
            break;
        case SET:
            slots[row[1]] = (i64)address(slots, row + 2);
            position += 4;
            break;
        case JUMP: position = row[1]; break;
        case JUMP_IF: position = slots[row[1]] ? row[2] : position + 3; break;
        case SWITCH: position = row[4 + clamp(*(int *)address(slots, row + 1), row[3])]; break;
        default: return FINISHED;
        }
    }
}

/* Runs from `position` on. Returns the position of a step that needs Python, or FINISHED. Any number
   of threads may be in here at once, each with its own slots and scratch. */
i64 run_plan(i64 threads, const i64 *table, i64 *slots, void *scratch, i64 position, i64 *clock) {
    const Caller caller = {least(threads, MAX_THREADS), scratch};
    const i64 mode = float_mode();
    set_float_mode(mode | ZERO_SUBNORMALS);
    pool.callers++;
    position = walk(&caller, table, slots, position, clock);
    pool.callers--;
    set_float_mode(mode);
    return position;
}
