/* Checking the guards of a compiled function: a table of instructions, which
 * `compiler/frontend/guards/table.py` writes and describes. */
#include <stdlib.h>

#include "cpython.h"

struct Python python;

enum { ATTRIBUTE, ITEM, COMPARE, CALL, METHOD, ITEMS, VALUES, IS, TYPE, TRUE, KEYS, DISTINCT };

typedef struct {
    idx length, constants, variables, results; /* how many there are of each */
    const Object *dict, *defaultdict;
    Object *missed;
    Object *objects[]; /* the constants, then as ints the results' registers and the instructions */
} Table;

typedef struct {
    int opcode, option, skip, count;
    int target; /* the register for the result, or the outcome that a test must have */
    int operands[];
} Instruction;

/* Other subclasses of dict may iterate in an order of their own. */
INLINE int is_dict(const Table *t, const Object *x) {
    return x->type == t->dict || x->type == t->defaultdict;
}

/* The operands after the name are pairs: a class, and where its objects keep that slot. */
INLINE Object *attribute(const Instruction *i, Object **r) {
    Object *x = r[i->operands[0]], *found;
    for (const int *slot = i->operands + 2; slot < i->operands + i->count; slot += 2)
        if (x->type == r[slot[0]] && (found = ((Object **)x)[slot[1]])) return owned(found);
    return python.PyObject_GetAttr(x, r[i->operands[1]]);
}

INLINE Object *call(const Instruction *i, Object **r) {
    Object *args[i->count + 1], *callee = r[i->option];
    for (idx n = 0; n < i->count; n++) args[n] = r[i->operands[n]];
    return i->opcode == CALL ? python.PyObject_Vectorcall(callee, args, i->count, NULL)
                             : python.PyObject_VectorcallMethod(callee, args, i->count, NULL);
}

/* Returns whether `x` has `count` items or values, or -1 if Python has raised. */
static int unpack(const Table *t, Object *x, int wants_values, Object **out, idx count) {
    if (is_dict(t, x)) {
        if (python.PyDict_Size(x) != count) return 0;
        Object *key, *value;
        for (intptr_t n = 0, at = 0; n < count && python.PyDict_Next(x, &at, &key, &value); n++)
            out[n] = owned(wants_values ? value : key);
        return 1;
    }
    Object *source = wants_values ? python.PyMapping_Values(x) : owned(x);
    Object *items = source ? python.PySequence_Tuple(source) : NULL;
    const int fits = items ? python.PyTuple_Size(items) == count : -1;
    for (idx n = 0; fits == 1 && n < count; n++) out[n] = owned(python.PyTuple_GetItem(items, n));
    python.Py_DecRef(source), python.Py_DecRef(items);
    return fits;
}

/* Whether the first operand is a dict whose keys are the very objects that follow. */
static int has_keys(const Table *t, const Instruction *i, Object **r) {
    Object *x = r[i->operands[0]], *key;
    if (!is_dict(t, x) || python.PyDict_Size(x) != i->count - 1) return 0;
    for (intptr_t n = 1, at = 0; n < i->count; n++)
        if (!python.PyDict_Next(x, &at, &key, NULL) || key != r[i->operands[n]]) return 0;
    return 1;
}

/* Enter the addresses into a hash table of 2^option places, and look for one that is there. */
static int are_distinct(const Instruction *i, Object **r) {
    const idx size = (idx)1 << i->option;
    Object **seen = calloc(size, sizeof *seen);
    if (!seen) return python.PyErr_NoMemory(), -1;
    idx n = 0;
    for (; n < i->count; n++) {
        Object *x = r[i->operands[n]];
        idx at = (uint64_t)x * 0x9E3779B97F4A7C15u >> (64 - i->option); /* Fibonacci hashing */
        while (seen[at] && seen[at] != x) at = (at + 1) & (size - 1);
        if (seen[at]) break;
        seen[at] = x;
    }
    return free(seen), n == i->count;
}

/* Returns 1 if all guards hold, 0 if one does not, and -1 if Python has raised. */
static int run(const Table *t, const int *word, Object **r) {
    for (const int *end = word + t->length; word < end;) {
        const Instruction *i = (const Instruction *)word;
        Object *made;
        int outcome;
        word = i->operands + i->count;
#define FIRST r[i->operands[0]]
#define SECOND r[i->operands[1]]
        switch (i->opcode) {
        case ATTRIBUTE: made = attribute(i, r); goto store;
        case ITEM: made = python.PyObject_GetItem(FIRST, SECOND); goto store;
        case COMPARE: made = python.PyObject_RichCompare(FIRST, SECOND, i->option); goto store;
        case CALL: case METHOD: made = call(i, r); goto store;
        case ITEMS: case VALUES:
            outcome = unpack(t, FIRST, i->opcode == VALUES, r + i->target, i->option);
            if (outcome != 1) return outcome;
            continue;
        case IS: outcome = FIRST == SECOND; break;
        case TYPE: outcome = FIRST->type == SECOND; break;
        case TRUE: outcome = python.PyObject_IsTrue(FIRST); break;
        case KEYS: outcome = has_keys(t, i, r); break;
        default: outcome = are_distinct(i, r);
        }
        if (outcome == i->target) word += i->skip;
        else if (outcome < 0) return -1;
        else if (!i->skip) return 0;
        continue;
    store:
        if (!(r[i->target] = made)) return -1;
    }
    return 1;
}

/* `self` is a tuple of the table and of the constants, which it keeps alive. Registers hold the
 * arguments and the variables, and below index 0 the constants. A variable owns a reference. */
BUILTIN(check_guards) {
    const Table *t = (const Table *)python.PyBytes_AsString(python.PyTuple_GetItem(self, 0));
    const int *results = (const int *)(t->objects + t->constants);
    Object **all = malloc((t->constants + t->variables) * sizeof *all), *found = NULL;
    if (!all) return python.PyErr_NoMemory();
    Object **r = all + t->constants;
    memcpy(all, t->objects, t->constants * sizeof *r);
    memset(r, 0, t->variables * sizeof *r);
    memcpy(r, args, count * sizeof *r);
    const int holds = run(t, results + t->results, r);
    if (holds == 0) found = owned(t->missed);
    if (holds == 1 && (found = python.PyTuple_New(t->results)))
        for (idx n = 0; n < t->results; n++) python.PyTuple_SetItem(found, n, owned(r[results[n]]));
    for (idx n = count; n < t->variables; n++)
        if (r[n]) python.Py_DecRef(r[n]);
    return free(all), found;
}
