/* CUPTI's callback for strays.py: notes work that a capturing thread sends to another stream, and
 * keeps it from running. It is in C because it is called on every thread, under other libraries'
 * locks, where waiting for the GIL could deadlock. It is loaded with ctypes, and uses no Python.
 *
 * It stops a call by changing its parameters. CUPTI declares those constant, so strays.py first
 * tests that the driver heeds such a change, and does without the callback if it does not. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <execinfo.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define EXPORTED __attribute__((visibility("default")))

/* These three are mirrored in strays.py. */
enum { IGNORED, KERNEL, KERNEL_EX, COPY, FILL, UPLOAD, DOWNLOAD, DETACH };

typedef struct {
    int32_t kind;
    int32_t stream_at; /* the offset of the stream among the parameters; -1 if it has none */
    int32_t zero_at;   /* that of a word which, made zero, leaves the call nothing to do */
} Rule;

typedef struct {
    const Rule *rules; /* by the callback's id */
    int (*is_capturing)(void *, int *);
    int (*finalize)(void);
    const uint64_t *state; /* the start and the stop of each range that the call may use */
    uint64_t state_count;
    void *stream;
    uint64_t thread;
    int32_t is_armed, kind, is_default_stream, downloads;
    int32_t only_default; /* whether to leave alone the work on other streams */
} Watch;

typedef struct {
    int32_t is_exit;
    const char *name;
    char *parameters;
} Call;

enum { LAST_DEFAULT_STREAM = 2, CONFIG_BYTES = 56, CONFIG_STREAM_AT = 32, MOST_DOWNLOADS = 16 };

static bool is_state(const Watch *watch, uint64_t address) {
    for (uint64_t at = 0; at < watch->state_count; at++)
        if (watch->state[2 * at] <= address && address < watch->state[2 * at + 1]) return true;
    return false;
}

/* Whether the caller is a function such as cufftMakePlan1d or cublasCreate, whose work must run. */
static bool is_set_up(void) {
    void *frames[64];
    Dl_info found;
    for (int at = backtrace(frames, 64); at--;) {
        const char *name = dladdr(frames[at], &found) ? found.dli_sname : NULL;
        if (name && !strncmp(name, "cu", 2) && (strstr(name, "Plan") || strstr(name, "Create")))
            return true;
    }
    return false;
}

static void note(Watch *watch, int32_t kind, bool is_default_stream) {
    /* What may be a library's set-up gives way to what cannot. */
    if (watch->kind == IGNORED || watch->kind == FILL || watch->kind == UPLOAD)
        watch->kind = kind, watch->is_default_stream = is_default_stream;
}

static void inspect(Watch *watch, Rule rule, char *parameters) {
    static _Alignas(8) char config[CONFIG_BYTES]; /* the caller's own is constant */
    void **stream = rule.stream_at < 0 ? NULL : (void **)(parameters + rule.stream_at);
    if (rule.kind == KERNEL_EX) {
        if (!*(char **)parameters) return;
        memcpy(config, *(char **)parameters, CONFIG_BYTES);
        stream = (void **)(config + CONFIG_STREAM_AT);
    }
    bool is_default = !stream || (uintptr_t)*stream <= LAST_DEFAULT_STREAM;
    int is_captured = 0;
    if (!is_default && watch->only_default) return;
    if (!is_default && (watch->is_capturing(*stream, &is_captured) || is_captured)) return;
    if (is_set_up()) return;

    if ((rule.kind == FILL || rule.kind == UPLOAD) && !is_state(watch, *(uint64_t *)parameters)) {
        /* It may fill a library's tables, which would stay wrong if it did not run. */
        if (is_default) note(watch, rule.kind, true);
        return;
    }
    note(watch, rule.kind == FILL || rule.kind == UPLOAD ? COPY : rule.kind, is_default);
    if (rule.kind == DOWNLOAD) {
        /* It has no effect on the device. But a loop that waits for its value would never end. */
        if (++watch->downloads > MOST_DOWNLOADS) *(void **)parameters = NULL;
    } else if (stream) {
        *stream = watch->stream; /* into the capture, which is then thrown away */
        if (rule.kind == KERNEL_EX) *(char **)parameters = config;
    } else {
        *(uint64_t *)(parameters + rule.zero_at) = 0;
    }
}

EXPORTED void unigraph_on_driver_call(Watch *watch, int domain, uint32_t id, const Call *call) {
    if (watch->thread != (uint64_t)pthread_self()) return;
    Rule rule = watch->rules[id];
    if (rule.kind == DETACH) {
        if (call->is_exit) watch->finalize(); /* the one place where CUPTI says that this is safe */
    } else if (watch->is_armed && !call->is_exit) {
        inspect(watch, rule, call->parameters);
    }
}
