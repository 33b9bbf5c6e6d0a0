/* Walks the table that encoding.py makes of a plan. An address is a slot and a byte offset.
   Each row is an opcode, which encoding.py defines, and then:

   LAUNCH   kernel, tasks, operand count, argument count, addresses, arguments
   HOST     nothing: Python runs this step
   SET      slot, address
   LOAD     slot, address of an address
   JUMP     target
   JUMP_IF  slot, target: taken unless the slot is 0
   SWITCH   address of an int32, target count, targets
   POLL     nothing: now and then, lets Python see to its signals
   FORK     blocks, slot count, target: what follows runs once for each block, up to an END
   SPREAD   a `Spread`: what follows runs once for each slice, up to an END
   END      nothing */
#include "cpu_features.h"
#include "threads.h"

#define POLL_NANOSECONDS 50000000
enum { FINISHED = -1 };
const i64 scratch_bytes = SCRATCH_BYTES;

INLINE char *address(const i64 *slots, const i64 *entry) {
    return (char *)(slots[entry[0]] + entry[1]);
}

/* A task of a LAUNCH, whose row is its arguments. Each thread works out the addresses for itself,
   which is faster than fetching them from another core. */
static int run_task(char *const *slots, const i64 *row, i64 task, void *scratch) {
    char *operands[row[3]];
    for (i64 i = 0; i < row[3]; i++) operands[i] = address((const i64 *)slots, row + 5 + 2 * i);
    return ((Kernel *)row[1])(operands, row + 5 + 2 * row[3], task, scratch);
}

typedef struct {
    i64 target, slot_count, slices;
    i64 in_lanes; /* So many of the slices run on one thread each. The threads share the others. */
    i64 lanes, lane_slot, lane_bytes, cursor_count;
    struct { i64 slot, step; } cursors[];
} Spread;

static Kernel walk_block;
static void walk_slices(const Caller *caller, const i64 *slots, const Spread *spread);

/* Inside a FORK, each launch has a run of tasks for each of the blocks, and this does one block's. */
static i64 walk(const Caller *caller, i64 *slots, i64 block, i64 blocks) {
    const i64 *const table = (const i64 *)slots[TABLE_SLOT];
    /* If there is one, it collects a launch's nanoseconds and runs at its position and the next. */
    i64 *const clock = (i64 *)slots[CLOCK_SLOT];
    for (i64 position = slots[POSITION_SLOT], deadline = 0;;) {
        const i64 *row = table + position;
        switch (row[0]) {
        case LAUNCH: {
            const i64 start = clock ? nanoseconds() : 0;
            const Job job = {run_task, (char *const *)slots, row, row[2]};
            if (blocks > 1)
                for (i64 each = job.tasks / blocks, task = block * each; task < (block + 1) * each; task++)
                    run_task(job.operands, row, task, caller->scratch);
            else if (launch(caller, &job)) return position;
            if (clock) clock[position] += nanoseconds() - start, clock[position + 1]++;
            position += 5 + 2 * row[3] + row[4];
            break;
        }
        case FORK:
            launch(caller, &(Job){walk_block, (char *const *)slots, row, row[1]});
            position = row[3];
            break;
        case SPREAD:
            walk_slices(caller, slots, (const Spread *)(row + 1));
            position = row[1];
            break;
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
        case LOAD:
            slots[row[1]] = *(i64 *)address(slots, row + 2);
            position += 4;
            break;
        case JUMP: position = row[1]; break;
        case JUMP_IF: position = slots[row[1]] ? row[2] : position + 3; break;
        case SWITCH: position = row[4 + clamp(*(int *)address(slots, row + 1), row[3])]; break;
        default: return FINISHED;
        }
    }
}

/* A task of a FORK, whose row is its arguments. It moves cursors of its own. */
static int walk_block(char *const *shared_slots, const i64 *row, i64 block, void *scratch) {
    i64 slots[row[2]];
    __builtin_memcpy(slots, shared_slots, sizeof slots);
    slots[POSITION_SLOT] = row + 4 - (const i64 *)slots[TABLE_SLOT];
    if (block) slots[CLOCK_SLOT] = 0;
    walk(&(Caller){1, scratch}, slots, block, row[1]);
    return 0;
}

static void walk_slice(const Caller *caller, const i64 *shared_slots, const Spread *spread, i64 lane, i64 slice) {
    i64 slots[spread->slot_count];
    __builtin_memcpy(slots, shared_slots, sizeof slots);
    slots[POSITION_SLOT] = (const i64 *)(spread->cursors + spread->cursor_count) - (const i64 *)slots[TABLE_SLOT];
    slots[spread->lane_slot] += lane * spread->lane_bytes;
    for (i64 i = 0; i < spread->cursor_count; i++) slots[spread->cursors[i].slot] += slice * spread->cursors[i].step;
    if (lane) slots[CLOCK_SLOT] = 0;
    walk(caller, slots, 0, 1);
}

/* A task. As with a launch's tasks, it starts on a share of its own, and then helps the others. */
static int walk_lane(char *const *operands, const i64 *args, i64 lane, void *scratch) {
    const Spread *spread = (const Spread *)args;
    _Atomic i64 *taken = (_Atomic i64 *)operands[1];
    for (i64 i = 0; i < spread->lanes; i++) {
        const i64 share = (lane + i) % spread->lanes, first = spread->in_lanes * share / spread->lanes;
        if (lane && !share && ((const i64 *)operands[0])[CLOCK_SLOT]) continue; /* Only the first lane is timed. */
        for (i64 slice; (slice = first + taken[share]++) < spread->in_lanes * (share + 1) / spread->lanes;)
            walk_slice(&(Caller){1, scratch}, (const i64 *)operands[0], spread, lane, slice);
    }
    return 0;
}

static void walk_slices(const Caller *caller, const i64 *slots, const Spread *spread) {
    _Atomic i64 taken[spread->lanes];
    for (i64 i = 0; i < spread->lanes; i++) atomic_init(taken + i, 0);
    launch(caller, &(Job){walk_lane, (char *[]){(char *)slots, (char *)taken}, (const i64 *)spread, spread->lanes});
    for (i64 slice = spread->in_lanes; slice < spread->slices; slice++) walk_slice(caller, slots, spread, 0, slice);
}

/* Runs from the position in the slots. Returns that of a step that needs Python, or FINISHED. Any
   number of threads may be in here at once, each with its own slots. */
i64 run_plan(i64 *slots) {
    const Caller caller = {least(slots[THREADS_SLOT], MAX_THREADS), (void *)slots[SCRATCH_SLOT]};
    slots[ARENA_SLOT] = slots[SCRATCH_SLOT] + SCRATCH_BYTES;
    const i64 mode = float_mode();
    set_float_mode(mode | ZERO_SUBNORMALS);
    pool.callers++;
    const i64 position = walk(&caller, slots, 0, 1);
    pool.callers--;
    set_float_mode(mode);
    return position;
}
