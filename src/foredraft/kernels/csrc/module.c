/* The Python face: functions that encode ops as bytes, and one that runs them.
 *
 * Tensors arrive as addresses, so nothing links against libtorch. cpu.py checks their shapes.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "ops.h"

#ifdef HAVE_X86
#include <cpuid.h>
#endif
#ifdef HAVE_DOTPROD
#include <sys/auxv.h>
#endif

static int address(PyObject *number, void *out) {
    *(void **)out = PyLong_AsVoidPtr(number);
    return !PyErr_Occurred();
}

#define AT(field) address, &(field)
#define MATRIX(m) AT((m).data), &(m).dtype, &(m).inputs, &(m).strips, &(m).plane_bytes, \
                  AT((m).scales)
#define ENCODE(op, ...)                                    \
    if (!PyArg_ParseTuple(args, __VA_ARGS__)) return NULL; \
    return PyBytes_FromStringAndSize((const char *)&op, sizeof op)

static PyObject *linear(PyObject *self, PyObject *args) {
    Op op = {LINEAR};
    Linear *o = &op.linear;
    ENCODE(op, "(O&iiinO&)O&O&O&O&O&iiif", MATRIX(o->weight), AT(o->x), AT(o->norm), AT(o->bias),
           AT(o->residual), AT(o->out), &o->outputs, &o->gate, &o->stride, &o->eps);
}

static PyObject *norm(PyObject *self, PyObject *args) {
    Op op = {NORM};
    Norm *o = &op.norm;
    ENCODE(op, "O&O&O&iiif", AT(o->x), AT(o->weight), AT(o->out), &o->width, &o->x_stride,
           &o->out_stride, &o->eps);
}

static PyObject *attention(PyObject *self, PyObject *args) {
    Op op = {ATTENTION};
    Attention *o = &op.attention;
    ENCODE(op, "O&O&O&O&O&iiiiippfff", AT(o->qkv), AT(o->q_norm), AT(o->k_norm), AT(o->sinks),
           AT(o->out), &o->layer, &o->heads, &o->kv_heads, &o->dim, &o->window, &o->chunked,
           &o->causal, &o->eps, &o->scale, &o->cap);
}

static PyObject *top_k(PyObject *self, PyObject *args) {
    Op op = {TOP_K};
    TopK *o = &op.top_k;
    ENCODE(op, "O&O&O&ii", AT(o->x), AT(o->probs), AT(o->indices), &o->width, &o->k);
}

static PyObject *gather(PyObject *self, PyObject *args) {
    Op op = {GATHER};
    Gather *o = &op.gather;
    ENCODE(op, "(O&iiinO&)O&O&", MATRIX(o->weight), AT(o->ids), AT(o->out));
}

static PyObject *noise(PyObject *self, PyObject *args) {
    Op op = {NOISE};
    Noise *o = &op.noise;
    ENCODE(op, "O&O&II", AT(o->ids), AT(o->out), &o->first, &o->second);
}

static PyObject *gating(PyObject *self, PyObject *args) {
    Op op = {GATING};
    Gating *o = &op.gating;
    ENCODE(op, "O&O&O&O&iiif", AT(o->x), AT(o->gates), AT(o->norm), AT(o->out), &o->width,
           &o->group, &o->gates_stride, &o->eps);
}

static PyObject *conv(PyObject *self, PyObject *args) {
    Op op = {CONV};
    Conv *o = &op.conv;
    ENCODE(op, "O&O&O&O&iiipn", AT(o->x), AT(o->weight), AT(o->bias), AT(o->out), &o->x_stride,
           &o->channels, &o->width, &o->silu, &o->record_offset);
}

static PyObject *scan(PyObject *self, PyObject *args) {
    Op op = {SCAN};
    Scan *o = &op.scan;
    ENCODE(op, "O&O&O&O&O&iiiiipnn", AT(o->qkv), AT(o->gates), AT(o->a_log), AT(o->dt_bias),
           AT(o->out), &o->gates_stride, &o->heads, &o->key_heads, &o->key_dim, &o->value_dim,
           &o->delta_rule, &o->state_offset, &o->record_offset);
}

/* The instruction sets that this processor runs, slowest first. A level is an index into them. */
static struct {
    const char *name;
    int (*run)(const Op *, int, const Pass *);
} sets[5];
static int set_count;

static void add_set(const char *name, int (*kernels)(const Op *, int, const Pass *)) {
    sets[set_count].name = name;
    sets[set_count++].run = kernels;
}

static void find_sets(void) {
    set_count = 0;
    add_set("portable", run_portable);
#ifdef HAVE_DOTPROD
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) add_set("NEON with the dot product", run_dotprod);
#endif
#ifdef HAVE_X86
    unsigned a, b, c, d;
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !(c & bit_F16C)) return;
    add_set("AVX2", run_avx2);
#ifdef HAVE_AVX_VNNI
    if (__get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & bit_AVXVNNI))
        add_set("AVX2 with VNNI", run_avx_vnni);
#endif
    if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq")) return;
    if (!__builtin_cpu_supports("avx512vl")) return;
    add_set("AVX-512", run_avx512);
    if (__builtin_cpu_supports("avx512vnni")) add_set("AVX-512 with VNNI", run_vnni);
#endif
}

static PyObject *instruction_sets(PyObject *self, PyObject *unused) {
    PyObject *names = PyTuple_New(set_count);
    for (int i = 0; names && i < set_count; i++) {
        PyObject *name = PyUnicode_FromString(sets[i].name);
        if (!name || PyTuple_SetItem(names, i, name)) Py_CLEAR(names);
    }
    return names;
}

/* run(level, ops, rows, threads[, the rest of a Pass]) */
static PyObject *run(PyObject *self, PyObject *args) {
    Pass p = {0};
    StatePass *s = &p.state;
    const char *bytes;
    Py_ssize_t size;
    int level, status;
    if (!PyArg_ParseTuple(args, "iy#ii|O&O&O&O&O&O&iiiiiO&O&O&O&O&O&nnii", &level, &bytes, &size,
                          &p.rows, &p.threads, AT(p.layout), AT(p.branches), AT(p.tables),
                          AT(p.rope), AT(p.keys), AT(p.values), &p.table_stride, &p.blocks,
                          &p.extent, &p.rotary, &p.cache_dtype, AT(s->states), AT(s->records),
                          AT(s->earlier), AT(s->own_records), AT(s->steps), AT(s->walks),
                          &s->state_floats, &s->record_floats, &s->history, &s->walk_count))
        return NULL;
    if (level < 0 || level >= set_count) return PyErr_Format(PyExc_ValueError, "no level %d", level);
    Py_BEGIN_ALLOW_THREADS
    status = sets[level].run((const Op *)bytes, (int)(size / sizeof(Op)), &p);
    Py_END_ALLOW_THREADS
    if (status) return PyErr_NoMemory();
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"linear", linear, METH_VARARGS},       {"norm", norm, METH_VARARGS},
    {"attention", attention, METH_VARARGS}, {"top_k", top_k, METH_VARARGS},
    {"gather", gather, METH_VARARGS},       {"run", run, METH_VARARGS},
    {"noise", noise, METH_VARARGS},         {"instruction_sets", instruction_sets, METH_NOARGS},
    {"gating", gating, METH_VARARGS},       {"conv", conv, METH_VARARGS},
    {"scan", scan, METH_VARARGS},           {NULL},
};

static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "_cpu", NULL, 0, functions};

PyMODINIT_FUNC PyInit__cpu(void) {
    find_sets();
    return PyModule_Create(&module);
}
