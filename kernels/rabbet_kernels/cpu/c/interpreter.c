/* Runs a fused loop from the bytecode that bytecode.py makes of it, with the bits of the generated C.

   It cuts a tile into blocks that fit the first-level cache: a few whole rows, or a part of one. For
   each, it points registers at the operands, runs the instructions, and reduces or stores results.
   An operand that is not laid out as values are passes through the register's own memory, its home.
   The tables `computations`, `reducers` and `dtypes` come from operations.py. */
#include "epilogue.h"
#include "instructions.h"
#include "loop.h"

enum { HOME_BYTES = 32 << 10, MAX_VECTORS = 16 * GROUP, TEMPORARY_BYTES = 8 * GROUP_LANES, ALIGNMENT = 128 };

typedef struct {
    /* What a read has left in it. */
    const char *first;
    i64 elements;
    int is_needed; /* By a write that must not start at once. */
} Home;

typedef struct {
    const Bytecode *code;
    Values *registers;
    Home *homes; /* Of each register. */
    char *memory;
    i64 vectors; /* In a full block. */
} Machine;

typedef struct { char *const *base; const i64 *row, *column; i64 top, left, bottom, right; } Tile;

typedef struct {
    i64 top, left, rows, columns, vectors;
    int by_rows; /* Whether each row is whole groups. If not, the block counts as one long row. */
    int is_whole; /* Whether that has no gaps, and is whole groups. */
} Extent;

INLINE Area area_of(const Transfer *transfer, const Tile *tile, const Extent *block) {
    const i64 i = transfer->operand, row = tile->row[i];
    const i64 column = transfer->access == STRIDED ? tile->column[i] : transfer->access == CONTIGUOUS;
    const i64 offset = (block->top * row + block->left * column) * dtypes[transfer->dtype].itemsize;
    return (Area){tile->base[i] + offset, row, column, block->rows, block->columns};
}

INLINE int is_plain(const Dtype *dtype) { return dtype->itemsize == dtype->lane_bytes; }

INLINE int serves_as_values(const Dtype *dtype, const Area *area, const Extent *block) {
    return is_plain(dtype) && area->column == 1 && (block->by_rows || (block->is_whole && area->row == area->columns));
}

static void load(const Dtype *dtype, Values *to, Area *area, const Extent *block, Home *home) {
    i64 vectors = block->rows * block->vectors;
    if (!area->column && (block->by_rows || block->rows == 1)) /* One group serves a whole row. */
        vectors = 0, area->columns = GROUP_LANES, *to = (Values){to->first, GROUP_LANES * to->lane, 0};
    if (home) {
        if (home->first == area->first && home->elements >= area->rows * area->columns) return;
        *home = (Home){area->first, area->rows * area->columns};
    }
    dtype->load(to, area);
    if (vectors % GROUP) clear_rest(to->first, vectors, to->lane);
}

/* For totals that change along a row. Those of one row may be those of the next. */
static void fold_rows(Fold *fold, const Dtype *dtype, Area totals, Values values, Values *spare, i64 vectors) {
    const int in_place = is_plain(dtype) && totals.column == 1 && totals.columns % LANES == 0;
    const i64 rows = totals.rows, together = is_plain(dtype) && !totals.row ? rows : 1;
    totals.rows = 1;
    for (i64 r = 0; r < rows; r += together, totals.first += totals.row * dtype->itemsize, values.first += values.row) {
        if (!in_place) dtype->load(spare, &totals);
        fold(in_place ? totals.first : spare->first, &values, together, vectors);
        if (!in_place) dtype->store(spare, &totals);
    }
}

static void run_transfers(const Machine *machine, const Transfer *transfer, i64 count, const Tile *tile, const Extent *block) {
    for (; count; count--, transfer++) {
        const Dtype *dtype = dtypes + transfer->dtype;
        Area area = area_of(transfer, tile, block);
        Values *values = machine->registers + transfer->values;
        Home *state = machine->homes + transfer->values;
        Values home = {machine->memory + transfer->home * machine->vectors * LANES, block->vectors * LANES * dtype->lane_bytes, dtype->lane_bytes};
        switch (transfer->kind) {
        case SPLAT:
            if (state->first == area.first) break;
            state->first = area.first;
            area.rows = 1, area.columns = GROUP_LANES;
            dtype->load(values, &area);
            break;
        case LOAD:
        case LOAD_ONCE:
        case AIM:
            if (serves_as_values(dtype, &area, block) && !state->is_needed) {
                *values = (Values){area.first, area.row * dtype->itemsize, dtype->itemsize};
                break;
            }
            *values = home;
            if (transfer->kind != AIM)
                load(dtype, values, &area, block, transfer->kind == LOAD_ONCE ? state : 0);
            break;
        case HOLD: *values = home; break;
        case STORE:
            if (values->first != area.first) dtype->store(values, &area);
            break;
        case REDUCE: {
            const Reducer *reducer = reducers + transfer->detail;
            const int opens = block->left == tile->left && (area.row || block->top == tile->top);
            const int closes = block->left + block->columns == tile->right && (area.row || block->top + block->rows == tile->bottom);
            if (area.column) fold_rows(reducer->fold, dtype, area, *values, &home, block->vectors);
            else reducer->accumulate(home.first, values, &area, opens, closes);
            break;
        }
        case FILL:
            home.row = 0;
            dtype->load(&home, &(Area){(char *)&transfer->detail, 0, 0, 1, area.columns});
            dtype->store(&home, &area);
        }
    }
}

static void run_tile(const Machine *machine, const Tile *tile, int is_start) {
    const Bytecode *code = machine->code;
    const int computes = !is_start && code->instructions.count;
    const i64 granule = computes ? GROUP_LANES : LANES, per_row = (tile->right - tile->left + LANES - 1) / LANES;
    i64 rows = per_row > machine->vectors / 2 ? 1 : (unsigned)machine->vectors / (unsigned)per_row;
    const i64 rows_per_group = GROUP >> __builtin_ctzll(per_row | GROUP);
    if (rows > rows_per_group) rows &= -rows_per_group;

    for (Extent block = {tile->top}; block.top < tile->bottom; block.top += rows)
        for (block.left = tile->left; block.left < tile->right; block.left += block.columns) {
            block.rows = least(rows, tile->bottom - block.top);
            block.columns = least(machine->vectors * LANES, tile->right - block.left);
            /* A long row's ragged end is a block of its own, so that only it is copied. */
            if (rows == 1 && block.columns > 3 * GROUP_LANES) block.columns &= -granule;
            block.vectors = (block.columns + LANES - 1) / LANES;
            block.by_rows = !(block.columns & (granule - 1));
            block.is_whole = block.columns % LANES == 0 && !(block.rows * block.columns & (granule - 1));
            if (is_start) {
                run_transfers(machine, ITEMS(code->starts), code->starts.count, tile, &block);
                continue;
            }
            run_transfers(machine, ITEMS(code->before), code->before.count, tile, &block);
            if (computes && block.by_rows) run_instructions(code, machine->registers, block.rows, block.vectors);
            else if (computes) run_instructions(code, machine->registers, 1, block.rows * block.vectors);
            run_transfers(machine, ITEMS(code->after), code->after.count, tile, &block);
        }
}

TILE(start_tile) { run_tile(context, &(Tile){base, row, column, 0, 0, rows, columns}, 1); }
TILE(interpret_tile) { run_tile(context, &(Tile){base, row, column, 0, 0, rows, columns}, 0); }

/* A write may lie on a read. If that is still needed when the write is computed, it waits at home. */
INLINE void protect_reads(const Machine *machine, char *const *operands) {
    const Transfer *first = ITEMS(machine->code->before), *end = first + machine->code->before.count;
    for (const Transfer *write = first; write < end; write++)
        for (const Transfer *read = first; write->kind == AIM && read < write; read++)
            if (read->kind == LOAD && operands[read->operand] == operands[write->operand] && read->detail > write->detail)
                machine->homes[write->values].is_needed = 1;
}

/* Runs a task of a loop, or else the tile of an epilogue. The memory is on the stack, since a kernel
   that calls an epilogue is using the thread's scratch. */
static void interpret(const Bytecode *code, char *const *operands, const LoopArgs *loop, i64 task, const Tile *tile) {
    const i64 fitting = HOME_BYTES / GROUP_LANES / (unsigned)code->home_bytes * GROUP;
    const i64 vectors = fitting ? least(fitting, MAX_VECTORS) : GROUP;
    char memory[code->temporaries * TEMPORARY_BYTES + code->home_bytes * vectors * LANES + ALIGNMENT];
    Values registers[code->registers];
    Home homes[code->registers];
    char *unused = memory + -(__UINTPTR_TYPE__)memory % ALIGNMENT;
    for (i64 i = 0; i < code->registers; i++) {
        registers[i] = (Values){unused}, homes[i] = (Home){0};
        if (i < code->temporaries) unused += TEMPORARY_BYTES;
    }
    Machine machine = {code, registers, homes, unused, vectors};
    protect_reads(&machine, operands);

    if (code->starts.count) walk_tiles(start_tile, &machine, operands, loop, ITEMS(loop->total_sizes), task);
    const i64 bits = (const i64[]){SUBNORMAL_BITS}[code->subnormals], mode = bits ? float_mode() : 0;
    if (bits) set_float_mode(mode & ~bits);
    if (loop) walk_tiles(interpret_tile, &machine, operands, loop, ITEMS(loop->sizes), task);
    else run_tile(&machine, tile, 0);
    if (bits) set_float_mode(mode);
}

KERNEL(interpret_loop, LoopArgs) {
    interpret((const Bytecode *)operands[args->task_strides.count], operands, args, task, 0);
    return 0;
}

PREBUILT_EPILOGUE(interpret_epilogue) {
    const Bytecode *code = (const Bytecode *)operands[EPILOGUE_BYTECODE - EPILOGUE_OPERANDS];
    const i64 *row = (const i64 *)operands[code->operands];
    interpret(code, operands, 0, 0, &(Tile){operands, row, 0, first_row, first_column, first_row + rows, first_column + columns});
}
