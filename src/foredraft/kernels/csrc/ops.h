/* The ops that Python describes and each instruction set runs. No Python or torch types here.
 *
 * The invariant of every kernel: each output is summed in one fixed order, whatever the other
 * rows, their number or the thread count. Speculative output is then bit-identical to plain output.
 */
#pragma once
#include <stddef.h>
#include <stdint.h>

enum {
    PANEL = 16,        /* output columns stored together in a packed weight */
    STRIP = 2 * PANEL, /* columns computed together; also the keys in one cache block */
    PHASES = 4,        /* planes that a panel's inputs are dealt to */
    TILE = 6,          /* rows whose sums fit in registers beside one panel */
    QUAD = 4,          /* 8-bit inputs in one word */
    GROUP = 64,        /* 8-bit inputs that share a scale */
};

typedef enum { F32, BF16, F16, I8, Q4_0, Q5_0, Q8_0, Q4_K, Q5_K, Q6_K } Dtype;

/* [2 panels, PHASES, strips, inputs / PHASES, PANEL], zero-padded: input k of a panel lies in plane
 * k % PHASES. A core reads several streams about 1.5 times as fast as one, since the hardware
 * prefetcher runs ahead in each. A bf16 panel stores columns j and j + 8 in the low and high half
 * of one word. The two panels of a gated matrix are gate and up.
 * In an 8-bit matrix, a quad of inputs takes the place of one, and inputs are padded to groups.
 * GGUF's types are in one plane, as [strips, blocks]; blocks.h describes a block. */
typedef struct {
    const char *data;
    int dtype, inputs, strips;
    ptrdiff_t plane_bytes;
    const char *scales; /* for I8: [strips, groups, 2 panels, PANEL], each panel as in bf16 */
} Matrix;

/* Where SwiGLU finds its gate. `out` holds it if gate and up differ in type, and so are two ops. */
typedef enum { NO_GATE, GATE_IN_PANEL, GATE_IN_OUT } Gate;

/* out = residual + gate(norm(x) @ weight + bias); norm, bias and residual may be NULL. */
typedef struct {
    Matrix weight;
    const float *x, *norm, *bias, *residual;
    float *out;
    int outputs, gate;
    int stride; /* of out and residual, which are wider than `outputs` for a part of a matrix */
    float eps;
} Linear;

/* RMS norm between column ranges of wider tensors, so that a concatenation costs nothing. */
typedef struct {
    const float *x, *weight;
    float *out;
    int width, x_stride, out_stride;
    float eps;
} Norm;

/* QK norm, RoPE, a write to the cache, then attention. qkv is [rows, heads + 2 * kv_heads, dim]. */
typedef struct {
    const float *qkv, *q_norm, *k_norm;
    const float *sinks; /* [heads] or NULL: a score that takes weight and has no value */
    float *out;
    int layer, heads, kv_heads, dim;
    int window, chunked;   /* a window of 0 sees everything; a chunked one does not slide */
    int causal;            /* whether to ignore a row's `ahead` */
    float eps, scale, cap; /* a score is cap * tanh(scale * q.k / cap); a cap of 0 is none */
} Attention;

/* The k best of each row, best first, ties to the lower index. */
typedef struct {
    const float *x;
    float *probs; /* softmax at the chosen indices, or NULL */
    int64_t *indices;
    int width, k;
} TopK;

/* Rows of the matrix that was packed: an embedding lookup that shares a tied head's storage. */
typedef struct {
    Matrix weight;
    const int64_t *ids;
    float *out;
} Gather;

/* Gumbel noise for one id a row: keyed_noise in core/sampling.py. */
typedef struct {
    const int32_t *ids;
    float *out;
    uint32_t first, second;
} Noise;

/* out = x * sigmoid(gates). With a norm, out = norm(each group of x) * silu(gates). */
typedef struct {
    const float *x, *gates, *norm;
    float *out;
    int width, group, gates_stride;
    float eps;
} Gating;

/* These two, Step and StatePass are described by their namesakes in state_operands.py. */
typedef struct {
    const float *x, *weight, *bias;
    float *out;
    int x_stride, channels, width, silu;
    ptrdiff_t record_offset;
} Conv;

typedef struct {
    const float *qkv, *gates;
    const float *a_log, *dt_bias; /* NULL if the gates are given as they are */
    float *out;
    int gates_stride, heads, key_heads, key_dim, value_dim, delta_rule;
    ptrdiff_t state_offset, record_offset;
} Scan;

typedef struct {
    enum { LINEAR, NORM, ATTENTION, TOP_K, GATHER, NOISE, GATING, CONV, SCAN } kind;
    union {
        Linear linear;
        Norm norm;
        Attention attention;
        TopK top_k;
        Gather gather;
        Noise noise;
        Gating gating;
        Conv conv;
        Scan scan;
    };
} Op;

/* A row sees cache entries [0, prefix), then those of its branch, which ends with its own, then the
 * next `ahead`. */
typedef struct {
    int32_t slot, prefix, branch_start, branch_size, ahead;
} Row;

enum { NONE = -1, EMPTY = -2 };

typedef struct {
    int32_t load, row, record, save;
} Step;

typedef struct {
    float *states, *records;
    const int32_t *earlier, *own_records;
    const Step *steps;
    const int32_t *walks;
    ptrdiff_t state_floats, record_floats;
    int history, walk_count;
} StatePass;

/* What changes from one run of the same ops to the next. The fields from `layout` on are for
 * attention, but for `state`, which is for Conv and Scan. */
typedef struct {
    int rows, threads;
    const Row *layout;
    const int32_t *branches;
    const int32_t *tables; /* [slots, table_stride]: a slot's blocks, in order */
    const float *rope;     /* [positions, rotary]: cosines, then sines */
    char *keys;            /* [layers, kv_heads, blocks, dim, STRIP] */
    char *values;          /* [layers, kv_heads, blocks, STRIP, dim padded to whole strips] */
    int table_stride, blocks;
    int extent; /* one past the highest cache entry of any row */
    int rotary; /* how many of a head's first dimensions RoPE turns */
    int cache_dtype; /* F32 or F16 */
    StatePass state;
} Pass;

/* Each returns 0, or -1 if it could not allocate its scratch memory. */
int run_portable(const Op *ops, int count, const Pass *pass);

#if defined(__x86_64__)
#define HAVE_X86 1
int run_avx2(const Op *ops, int count, const Pass *pass);
int run_avx512(const Op *ops, int count, const Pass *pass);
int run_vnni(const Op *ops, int count, const Pass *pass);
#if __GNUC__ >= 11 || __clang_major__ >= 13
#define HAVE_AVX_VNNI 1
int run_avx_vnni(const Op *ops, int count, const Pass *pass);
#endif
#endif

/* Where the compiler assumes the dot product, as Apple's does, the portable kernels have it. */
#if defined(__aarch64__) && defined(__linux__) && !defined(__ARM_FEATURE_DOTPROD) && \
    (__GNUC__ >= 9 || __clang_major__ >= 16)
#define HAVE_DOTPROD 1
int run_dotprod(const Op *ops, int count, const Pass *pass);
#endif
