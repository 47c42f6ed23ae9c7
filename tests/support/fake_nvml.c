/* A libnvidia-ml.so.1 that answers from files: DIRECTORY/$TORCHPASS_NODE/<gpu>.<key>. See fake_nvml.py. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { OK = 0, INVALID = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7, TIMEOUT = 10, LOST = 15, VERSION = 25 };
typedef unsigned long long u64;
typedef struct { int index; u64 registered; } *Gpu;
typedef struct { unsigned id, scope; long long stamp, latency; unsigned type, status; u64 value; } Field;
typedef struct { Gpu gpu; u64 type, data; unsigned instance, compute; } Event;
typedef struct { unsigned version; unsigned char cluster[16]; unsigned status, clique; unsigned char state;
                 unsigned mask; unsigned char summary; } Fabric;
typedef struct { unsigned version; u64 counts[11]; unsigned is_exceeded; } Sram;

static struct { int index; u64 registered; } gpus[32]; /* From 16 on, each GPU's one MIG instance. */
static long events_read;

static FILE *open_file(const char *name, const char *mode) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s/%s", DIRECTORY, getenv("TORCHPASS_NODE"), name);
    return fopen(path, mode);
}

/* "!N" is the error N, and "hang" blocks for as long as the file says so, which "hung.<file>" shows. */
static int read_text(int gpu, const char *key, char *text) {
    char name[64];
    snprintf(name, sizeof name, "%d.%s", gpu, key);
    for (;; usleep(20000)) {
        FILE *file = open_file(name, "r");
        if (!file) return NOT_SUPPORTED;
        text[fread(text, 1, 95, file)] = 0;
        fclose(file);
        if (strcmp(text, "hang")) return text[0] == '!' ? atoi(text + 1) : OK;
        snprintf(text, 96, "hung.%s", name);
        fclose(open_file(text, "w"));
    }
}

/* "+N T" has grown by N a second since the time T. The key "every" holds an error for every call. */
static int read_number(Gpu gpu, const char *key, u64 *number) {
    char text[96];
    double rate, since;
    struct timespec now;
    int status = read_text(gpu->index, "every", text);
    if (status != NOT_SUPPORTED && status != OK) return status;
    if ((status = read_text(gpu->index, key, text))) return status;
    clock_gettime(CLOCK_REALTIME, &now);
    if (sscanf(text, "+%lf %lf", &rate, &since) == 2) *number = rate * (now.tv_sec + now.tv_nsec / 1e9 - since);
    else *number = strtoull(text, 0, 0);
    return OK;
}

static int read_unsigned(Gpu gpu, const char *key, unsigned *out) {
    u64 number = 0;
    int status = read_number(gpu, key, &number);
    *out = number;
    return status;
}

int nvmlInitWithFlags(unsigned flags) {
    char text[96];
    for (int index = 0; index < 32; index++) gpus[index].index = index;
    return read_text(0, "init", text);
}

const char *nvmlErrorString(int status) { return "An error of the fake"; }

int nvmlDeviceGetUUID(Gpu gpu, char *text, unsigned size) {
    int status = read_text(gpu->index % 16, "uuid", text);
    if (gpu->index >= 16) memcpy(text, "MIG", 3);
    return status;
}

int nvmlDeviceGetName(Gpu gpu, char *text, unsigned size) { return read_text(gpu->index, "model", text); }

int nvmlDeviceGetCount_v2(unsigned *count) {
    char text[96];
    for (*count = 0; read_text(*count, "uuid", text) != NOT_SUPPORTED;) ++*count;
    return OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu *gpu) {
    u64 unused;
    *gpu = (Gpu)&gpus[index];
    return read_number(*gpu, "uuid", &unused);
}

/* As with the real one, a search fails if any GPU is lost. A MIG instance is named after its parent. */
int nvmlDeviceGetHandleByUUID(const char *uuid, Gpu *gpu) {
    char text[96];
    for (int index = 0; index < 16; index++)
        if (read_text(index, "every", text) == LOST) return LOST;
    for (int index = 0; index < 16; index++)
        if (!read_text(index, "uuid", text) && !strcmp(text + 3, uuid + 3))
            return *gpu = (Gpu)&gpus[index + 16 * (uuid[0] == 'M')], OK;
    return NOT_FOUND;
}

int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(Gpu mig, Gpu *gpu) { return *gpu = (Gpu)&gpus[mig->index - 16], OK; }
int nvmlDeviceGetMigMode(Gpu gpu, unsigned *mode, unsigned *pending) { return read_unsigned(gpu, "mig", mode); }
int nvmlDeviceGetMaxMigDeviceCount(Gpu gpu, unsigned *count) { return *count = 7, OK; }

int nvmlDeviceGetMigDeviceHandleByIndex(Gpu gpu, unsigned index, Gpu *mig) {
    return *mig = (Gpu)&gpus[gpu->index + 16], index == 3 ? OK : NOT_FOUND;
}

int nvmlDeviceGetSramEccErrorStatus(Gpu gpu, Sram *sram) {
    return sram->version == (1 << 24 | sizeof *sram) ? read_unsigned(gpu, "sram", &sram->is_exceeded) : VERSION;
}

int nvmlDeviceGetTotalEccErrors(Gpu gpu, unsigned kind, unsigned counter, u64 *count) {
    return counter ? INVALID : read_number(gpu, kind ? "uncorrected" : "corrected", count);
}

int nvmlDeviceGetRemappedRows(Gpu gpu, unsigned *rows, unsigned *uncorrected, unsigned *pending, unsigned *failed) {
    read_unsigned(gpu, "pending", pending);
    read_unsigned(gpu, "remap_failed", failed);
    *uncorrected = 0;
    return read_unsigned(gpu, "rows", rows);
}

int nvmlDeviceGetRetiredPages(Gpu gpu, unsigned cause, unsigned *count, u64 *pages) {
    unsigned room = *count;
    int status = read_unsigned(gpu, "pages", count);
    if (cause) *count = 0;
    return status ? status : *count > room ? TOO_SMALL : OK;
}

int nvmlDeviceGetRetiredPagesPendingStatus(Gpu gpu, unsigned *out) { return read_unsigned(gpu, "pending", out); }
int nvmlDeviceGetMarginTemperature(Gpu gpu, unsigned *out) { return read_unsigned(gpu, "margin", out + 1); }
#ifdef OLD_DRIVER
int nvmlDeviceGetTemperature(Gpu gpu, unsigned sensor, unsigned *out) { return read_unsigned(gpu, "temperature", out); }
#else
int nvmlDeviceGetTemperatureV(Gpu gpu, unsigned *out) { return read_unsigned(gpu, "temperature", out + 2); }
#endif
int nvmlDeviceGetCurrentClocksEventReasons(Gpu gpu, u64 *out) { return read_number(gpu, "clock_reasons", out); }
int nvmlDeviceGetSupportedEventTypes(Gpu gpu, u64 *out) { return read_number(gpu, "event_types", out); }

int nvmlDeviceGetTemperatureThreshold(Gpu gpu, unsigned kind, unsigned *out) {
    return kind == 1 ? read_unsigned(gpu, "slowdown_temperature", out) : NOT_SUPPORTED;
}

int nvmlDeviceGetNvLinkState(Gpu gpu, unsigned link, unsigned *state) {
    char key[32];
    snprintf(key, sizeof key, "link%u", link);
    return read_unsigned(gpu, key, state);
}

int nvmlDeviceGetFieldValues(Gpu gpu, int count, Field *fields) {
    for (Field *field = fields; field < fields + count; field++) {
        char key[48];
        snprintf(key, sizeof key, "field%u_%u", field->id, field->scope);
        field->type = 3;
        field->status = read_number(gpu, key, &field->value);
    }
    return OK;
}

/* A GPU with no "clique" has no fabric. */
int nvmlDeviceGetGpuFabricInfoV(Gpu gpu, Fabric *fabric) {
    unsigned state, summary;
#ifdef OLD_DRIVER
    if (fabric->version >> 24 != 2) return VERSION;
#endif
    memset(fabric->cluster, 7, sizeof fabric->cluster);
    fabric->state = read_unsigned(gpu, "fabric_state", &state) ? 3 : state;
    read_unsigned(gpu, "fabric_status", &fabric->status);
    read_unsigned(gpu, "fabric_mask", &fabric->mask);
    read_unsigned(gpu, "fabric_summary", &summary);
    if (fabric->version >> 24 == 3) fabric->summary = summary;
    return read_unsigned(gpu, "clique", &fabric->clique);
}

/* As with the real one, nothing from before is seen. */
int nvmlEventSetCreate(void **set) {
    FILE *file = open_file("events", "r");
    fseek(file, 0, SEEK_END);
    events_read = ftell(file);
    fclose(file);
    return *set = &events_read, OK;
}

int nvmlDeviceRegisterEvents(Gpu gpu, u64 types, void *set) { return gpu->registered = types, OK; }

/* Each line of the file "events" is a GPU's index, a type and its data. */
int nvmlEventSetWait_v2(void *set, Event *event, unsigned milliseconds) {
    for (unsigned waited = 0;; waited += 20, usleep(20000)) {
        FILE *file = open_file("events", "r");
        int index;
        fseek(file, events_read, SEEK_SET);
        while (fscanf(file, "%d %llu %llu\n", &index, &event->type, &event->data) == 3) {
            events_read = ftell(file);
            event->gpu = (Gpu)&gpus[index];
            if (event->gpu->registered & event->type) return fclose(file), OK;
        }
        fclose(file);
        if (waited >= milliseconds) return TIMEOUT;
    }
}
